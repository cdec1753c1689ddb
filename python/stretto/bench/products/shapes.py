"""The products of a model, as a call of it without weights shows them."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stretto.bench.job import Job

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    kind: str
    x: Dims  # for attention, the queries as (batch, heads, tokens, head size)
    weight: Dims  # for attention, the keys and the values
    flops: int
    has_bias: bool = False
    stride: Dims = ()
    padding: Dims = ()
    groups: int = 1
    mask: Dims = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Product":
        return cls(**{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()})  # type: ignore[arg-type]

    @property
    def label(self) -> str:
        if self.kind == "attention":
            batch, heads, queries, size = self.x
            return f"{batch}x{heads} heads of {size}, {queries} on {self.weight[2]}" + ", masked" * bool(
                self.mask
            )
        label = f"{_times(self.x)} -> {self.weight[0]}"
        if self.kind == "conv":
            label += f", {_times(self.weight[2:])}" + f", stride {_times(self.stride)}" * (
                max(self.stride) > 1
            )
        return label + f", {self.groups} groups" * (self.groups > 1) + ", bias" * self.has_bias


def _times(dims: Dims) -> str:
    return "x".join(map(str, dims))


def _linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Product:
    rows = math.prod(x.shape[:-1])
    return Product(
        "linear", (rows, x.shape[-1]), tuple(weight.shape), 2 * rows * weight.numel(), bias is not None
    )


def _conv(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Product:
    """No preset dilates."""
    stride, padding = (
        (each,) * (x.ndim - 2) if isinstance(each, int) else tuple(each) for each in (stride, padding)
    )
    flops = 2 * out.numel() * math.prod(weight.shape[1:])
    return Product(
        "conv", tuple(x.shape), tuple(weight.shape), flops, bias is not None, stride, padding, groups
    )


def _attention(
    out: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: Any, attn_mask: Any = None, **_: Any
) -> Product:
    mask = () if attn_mask is None else tuple(attn_mask.shape)
    return Product(
        "attention", tuple(query.shape), tuple(key.shape), 4 * out.numel() * key.shape[2], mask=mask
    )


_DESCRIBERS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.conv2d: _conv,
    functional.conv3d: _conv,
    functional.scaled_dot_product_attention: _attention,
}


class _Collector(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Product] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if describe := _DESCRIBERS.get(func):
            self.counts[describe(out, *args, **kwargs or {})] += 1
        return out


def collect(job: Job, models: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each distinct product of the models, which come with their shapes, and how often each model has it."""
    from stretto.bench import workload
    from stretto.bench.presets import PRESETS, Shape

    found: dict[Product, Counter[str]] = {}
    for model, shape in models.items():
        collector = _Collector()
        for part in PRESETS[model].parts:
            workload.dry_run(model, part, Shape(**shape), collector)
        for product, count in collector.counts.items():
            found.setdefault(product, Counter())[model] = count
    return [{"shape": asdict(each), "label": each.label, "models": counts} for each, counts in found.items()]
