"""Tensors without values, and the shapes and strides of what operators make of them."""

import functools
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

from stretto.base import devices
from stretto.base.layout import Layout, device_of
from stretto.base.lru import LRU
from stretto.capture.exceptions import GraphBreak
from stretto.capture.guards import keys
from stretto.capture.lowering.builder import Shape, as_tensors
from stretto.capture.lowering.operators import traits_of
from stretto.capture.lowering.registry import map_arguments

MAX_PREDICTIONS = 4096  # about ten sizes of SDXL


class Fake(torch.Tensor):
    """A tensor without values. PyTorch's own kind costs ten times as much to make."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a tensor from one of Stretto's recordings, which has no values")


def make_fake(layout: Layout, offset: int = 0) -> torch.Tensor:
    """It ends up as a plain `Tensor`, since code may ask whether `type(x) is Tensor`."""
    dtype, shape, strides, device = layout
    fake = torch.Tensor._make_wrapper_subclass(Fake, shape, strides, offset, dtype=dtype, device=device)
    fake.__class__ = torch.Tensor  # type: ignore[assignment]
    return fake


def unmask(fake: torch.Tensor) -> None:
    """Makes any use of one that has outlived its recording say so."""
    fake.__class__ = Fake


def relay_out(fake: torch.Tensor, layout: Layout) -> None:
    with no_dispatch():
        fake.as_strided_(layout.shape, layout.strides)


_predictions: LRU[tuple[Any]] = LRU(MAX_PREDICTIONS)


def predict(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result, with meta tensors. A view's offset counts from that of its source."""
    key = (op, torch.get_default_dtype(), _describe(args), _describe(tuple(kwargs.items())))
    known = _predictions.get(key)
    if known is None:
        result = None if kwargs else _shortcut(op, *args)
        known = (map_arguments(_as_meta, _run(op, args, kwargs)) if result is None else result,)
        _predictions.put(key, known)
    return known[0]


def query(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator that only asks about its tensors."""
    args, kwargs = map_arguments(_as_pytorchs_fake, (args, kwargs))
    return op(*args, **kwargs)


def _describe(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.dtype, item.shape, item.stride(), item.device
    if isinstance(item, list | tuple):
        return tuple(map(_describe, item))
    return keys.constant_token(item) or type(item)  # a generator


@functools.cache
def _mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # it would grow with every new shape
    return mode


def _meta(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _as_meta(item: Any) -> Any:
    return _placed(_meta(item), item.fake_device) if type(item) is FakeTensor else item


def _placed(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    meta.fake_device = device  # type: ignore[attr-defined]
    return meta


def _as_pytorchs_fake(item: Any) -> Any:
    return FakeTensor(_mode(), _meta(item), item.device) if isinstance(item, torch.Tensor) else item


def _shortcut(op: Any, x: Any = None, *rest: Any) -> torch.Tensor | None:
    """Plain uses of the operators on which PyTorch's fakes spend milliseconds."""
    aten = torch.ops.aten
    if op not in (
        aten.linear.default,
        aten.convolution.default,
        aten.layer_norm.default,
        aten.group_norm.default,
    ):
        return None
    parameters = as_tensors(rest)
    if (
        x.dim() < 2
        or not x.numel()
        or not x.is_floating_point()
        or any(p.dtype != x.dtype or p.device != x.device for p in parameters)
    ):
        return None
    shape, layout = tuple(x.shape), torch.contiguous_format
    if op is aten.linear.default:
        weight, *vectors = parameters
        fits = x.is_contiguous() and weight.shape[1:] == shape[-1:]
        shape, width = (*shape[:-1], *weight.shape[:1]), weight.shape[:1]
    elif op is aten.convolution.default:
        weight, *vectors = parameters
        sides, width = _convolved_sides(x, weight, *rest[2:]), weight.shape[:1]
        fits, shape = bool(sides), (shape[0], *width, *sides)
    elif op is aten.layer_norm.default:
        fits, vectors, width = tuple(rest[0]) == shape[-1:], parameters, x.shape[-1:]
    else:
        fits, vectors, width = rest[0] > 0 and shape[1] % rest[0] == 0, parameters, x.shape[1:2]
        layout = _group_norm_format(x)
    if not fits or any(vector.shape != width for vector in vectors):
        return None
    return _placed(torch.empty(shape, dtype=x.dtype, device="meta", memory_format=layout), x.device)


def _group_norm_format(x: torch.Tensor) -> torch.memory_format:
    """Only the CPU's real kernel keeps channels last."""
    return suggest_memory_format(x) if device_of(x) == devices.CPU else torch.contiguous_format


def _convolved_sides(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    _: Shape,
    groups: int,
) -> list[int]:
    """Empty unless this is a valid, ordinary 2D convolution of contiguous tensors."""
    plain = not transposed and groups == 1 and x.dim() == weight.dim() == 4 and x.shape[1] == weight.shape[1]
    if not plain or any(suggest_memory_format(t) != torch.contiguous_format for t in (x, weight)):
        return []
    if not len(stride) == len(padding) == len(dilation) == 2 or min(*stride, *dilation, *weight.shape) < 1:
        return []
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    return sides if min(sides) > 0 and min(padding) >= 0 else []


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    traits = traits_of(op)
    if traits.view or op.is_view:  # the same on every device, and much faster without PyTorch's fakes
        device = args[0].device
        args, kwargs = map_arguments(lambda t: _meta(t) if torch.is_tensor(t) else t, (args, kwargs))
        result = op(*args, **kwargs)
        for view in as_tensors(result):
            _placed(view, device)
    else:
        args, kwargs = map_arguments(_as_pytorchs_fake, (args, kwargs))
        with _mode():
            result = op(*args, **kwargs)
            if op is torch.ops.aten.group_norm.default:
                result = torch.empty_like(result, memory_format=_group_norm_format(args[0]))
    for tensor in as_tensors(result):
        odd = tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg()
        device = device_of(tensor)
        if odd or (device.type != "cpu" and devices.why_unplanned(device)) or tensor.dtype not in keys.DTYPES:
            raise GraphBreak(f"{traits.name} makes a kind of tensor that is not planned")
    return result
