"""Operators that copy elements without arithmetic: joining, repeating, padding and indexing."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stretto.capture.exceptions import GraphBreak, Unsupported
from stretto.capture.lowering.builder import Builder, Spec, Value
from stretto.capture.lowering.programs import converted
from stretto.capture.lowering.registry import Call, lowers


def _join(call: Call, parts: Sequence[Value], dim: int) -> Value:
    dtype = call.result.dtype
    if dtype.is_complex and any(part.dtype != dtype for part in parts):
        raise Unsupported("no kernel for complex numbers")
    return call.g.concat([call.g.cast(part, dtype) for part in parts], dim)


@lowers("cat")
def _cat(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    # PyTorch skips an empty vector whatever the rank of the others.
    parts = [part for part in parts if part.shape != (0,)] or parts
    return _join(call, parts, dim % len(call.result.shape))


@lowers("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(call.result.shape)
    return _join(call, [call.g.reshape(p, (*p.shape[:dim], 1, *p.shape[dim:])) for p in parts], dim)


@lowers("repeat")
def _repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spaced: list[int] = []
    tiled: list[int] = []
    for count, size in zip(repeats, shape, strict=True):
        spaced += [size] if count == 1 else [1, size]
        tiled += [size] if count == 1 else [count, size]
    return call.g.reshape(call.g.expand(call.g.reshape(x, spaced), tiled), call.result.shape)


@lowers("constant_pad_nd")
def _pad(call: Call, x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    fill = converted(value, x.dtype)
    if any(amount < 0 for amount in amounts) or (isinstance(fill, int) and abs(fill) > 2**24):
        raise Unsupported("no kernel for negative padding, or padding with a huge integer")
    return call.g.pad(x, amounts[-2::-2], amounts[::-2], fill)


@lowers("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    channels, (height, width) = call.result.shape[-3], x.shape[-2:]
    split = call.g.reshape(x, (math.prod(x.shape[:-3]), channels, factor, factor, height, width))
    return call.g.reshape(call.g.permute(split, (0, 1, 4, 2, 5, 3)), call.result.shape)


@lowers("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Value, factor: int) -> Value:
    channels, (height, width) = x.shape[-3], call.result.shape[-2:]
    split = call.g.reshape(x, (math.prod(x.shape[:-3]), channels, height, factor, width, factor))
    return call.g.reshape(call.g.permute(split, (0, 1, 3, 5, 2, 4)), call.result.shape)


def gather(g: Builder, table: Value, indices: Sequence[Value], wrap: bool) -> Value:
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
        raise Unsupported("no kernel for indices that are not int32 or int64")
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in indices)))
    result = Spec(shape + table.shape[len(indices) :], table.dtype)

    def pick(source: torch.Tensor, *positions: torch.Tensor) -> torch.Tensor:
        if wrap:
            return source[positions]
        return source.index_select(0, positions[0].reshape(-1)).reshape(result.shape)

    inputs = [table, *(g.expand(g.cast(index, torch.int64), shape) for index in indices)]
    return g.node("gather", inputs, result, pick, wrap=int(wrap))


def _gather_along(call: Call, x: Value, dims: list[int], indices: Sequence[Value], wrap: bool) -> Value:
    """The indices' dimensions replace `dims` if those are adjacent, and come first otherwise."""
    g = call.g
    others = [d for d in range(x.rank) if d not in dims]
    picked = gather(g, g.permute(x, dims + others), indices, wrap)
    count = picked.rank - len(others)
    place = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    return g.permute(
        picked, [*range(count, count + place), *range(count), *range(count + place, picked.rank)]
    )


@lowers("embedding")
def _embedding(call: Call, table: Value, indices: Value, *_: Any) -> Value:
    return gather(call.g, table, [indices], wrap=False)


@lowers("embedding_bag")
def _embedding_bag(call: Call, *_: Any, **__: Any) -> Value:
    raise GraphBreak("it uses embedding_bag, whose fake kernel gives other shapes than the real one")


@lowers("index.Tensor")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    dims = [d for d, index in enumerate(indices) if index]
    return _gather_along(call, x, dims, [index for index in indices if index], wrap=True)


@lowers("flip")
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        backwards = call.g.constant(torch.arange(x.shape[dim] - 1, -1, -1, device="cpu"))
        x = _gather_along(call, x, [dim % x.rank], [backwards], wrap=False)
    return x


@lowers("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    if x.rank == 0:
        raise Unsupported("no kernel that indexes a scalar")
    return call.g.reshape(_gather_along(call, x, [dim % x.rank], [index], wrap=False), call.result.shape)
