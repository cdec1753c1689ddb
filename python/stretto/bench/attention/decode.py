"""`block` decoding against the speed at which the same memory can be read at all."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stretto import _core, attention
from stretto.attention.common.pages import Pages
from stretto.base.calls import capsule
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown
from stretto.bench.turns import duration, ratio

_BLOCK_SIZE = 16
_CACHE_BYTES = 1 << 29  # at least, in fp32 and bf16: far more than a level 3 cache
_STREAMS = (1, 2, 4, 8)
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}


class _Model(NamedTuple):
    model: str
    heads: int
    key_heads: int
    head_size: int
    tokens: int


_MODELS = (
    _Model("Llama 2 7B", 32, 32, 128, 4096),
    _Model("GPT-2", 12, 12, 64, 1024),
    _Model("Qwen3 1.7B", 16, 8, 128, 4096),
    _Model("Llama 3 8B", 32, 8, 128, 4096),
)


def _filled(blocks: int, model: _Model, dtype: torch.dtype) -> Pages:
    """The memory of a `PagedCache`. Drawing it all would take too long, so blocks repeat."""
    shape, sizes = (blocks, _BLOCK_SIZE, model.key_heads), (model.head_size, model.head_size)
    pages = Pages.empty(shape, sizes, dtype, torch.device("cpu"))
    for each in (pages.keys, pages.values):
        some = torch.randn(min(blocks, 61), *each.shape[1:])
        some = ((32 * some).clamp(-127, 127) if dtype is torch.int8 else some).to(dtype)
        for part in each.split(len(some)):
            part.copy_(some[: len(part)])
    for scales in pages.tensors()[2:]:
        scales.fill_(1 / 32)
    return pages


def _read(tensors: list[Tensor], streams: int, threads: int) -> None:
    for each in tensors:
        _core.read_memory(capsule(each), streams, threads)


def _row(run: Run, model: _Model, name: str) -> dict[str, Any]:
    dtype = _TYPES[name]
    sequence_bytes = 2 * model.tokens * model.key_heads * model.head_size * max(dtype.itemsize, 2)
    sequences = 2 if run.quick else -(-_CACHE_BYTES // sequence_bytes)
    pages = _filled(sequences * model.tokens // _BLOCK_SIZE, model, dtype)
    tables = (
        torch.randperm(len(pages.keys)).view(sequences, -1),
        torch.arange(sequences + 1),
        torch.full((sequences,), model.tokens),
    )
    query = torch.randn(sequences, model.heads, model.head_size).to(
        torch.float32 if name == "int8" else dtype
    )
    scales = {"key_scales": pages.key_scales, "value_scales": pages.value_scales}
    calls: dict[str, Callable[[], object]] = {
        "block": partial(attention.get_backend("block", "cpu"), query, *pages[:2], *tables, **scales),
        **{f"read {n}": partial(_read, pages.tensors(), n, run.threads) for n in _STREAMS},
    }
    if name != "int8":  # the same memory as a dense cache, which has nothing to gather
        key, value = (each.view(sequences, model.key_heads, model.tokens, -1) for each in pages.tensors())
        calls["pytorch"] = partial(
            functional.scaled_dot_product_attention, query[:, :, None], key, value, enable_gqa=True
        )
    seconds = run.interleaved(calls)
    read = min((seconds[f"read {n}"] for n in _STREAMS), key=median)
    size = sum(each.nbytes for each in pages.tensors())
    flops = 4 * sequences * model.tokens * model.heads * model.head_size
    return {
        **model._asdict(),
        "cache": name,
        "sequences": sequences,
        "bytes": size,
        "seconds": seconds,
        "bytes_per_second": size / median(seconds["block"]),
        "bandwidth": size / median(read),
        "share_of_bandwidth": ratio(read, seconds["block"]),
        "share_of_peak": flops / median(seconds["block"]) / run.fma_peak,
        "against_pytorch": ratio(seconds["pytorch"], seconds["block"]) if "pytorch" in seconds else None,
    }


def measure(run: Run) -> dict[str, Any]:
    models = [_MODELS[-1]._replace(tokens=64)] if run.quick else _MODELS
    return {"rows": [_row(run, model, name) for model in models for name in _TYPES]}


def render(result: dict[str, Any]) -> str:
    lines = [
        [
            row["model"],
            f"{row['heads']} / {row['key_heads']} x {row['head_size']}",
            f"{row['sequences']} x {row['tokens']:,}",
            row["cache"],
            duration(row["seconds"]["block"]),
            f"{row['bytes_per_second'] / 1e9:.1f} of {row['bandwidth'] / 1e9:.1f}",
            f"{row['share_of_bandwidth']:.0%}",
            f"{row['share_of_peak']:.0%}",
            "" if row["against_pytorch"] is None else f"{row['against_pytorch']:.2f}x",
        ]
        for row in result["rows"]
    ]
    headers = [
        "model",
        "heads",
        "tokens",
        "cache",
        "block",
        "GB/s",
        "of bandwidth",
        "of FMA peak",
        "vs PyTorch",
    ]
    return (
        f"block, decoding one token of each sequence from shuffled blocks of {_BLOCK_SIZE}\n\n"
        f"{markdown(headers, lines)}\n\n"
        "Bandwidth is the fastest of four plain reads of the same memory, in order. "
        "PyTorch takes it as a dense cache."
    )
