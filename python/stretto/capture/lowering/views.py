"""Operators whose results share memory with their first argument.

A rule takes the argument's shape, the results' shapes and the other arguments, and gives each result's steps.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from stretto.capture.lowering.aliases import AsComplex, AsReal, Expand, Permute, Reshape, Slice, Step
from stretto.capture.lowering.builder import Shape

Steps = list[list[Step]]


def _reshape(shape: Shape, results: list[Shape], *_: Any, **__: Any) -> Steps:
    return [[Reshape(results[0])]]


def _expand(shape: Shape, results: list[Shape], *_: Any, **__: Any) -> Steps:
    return [[Expand(results[0])]]


def _permute(shape: Shape, results: list[Shape], dims: Sequence[int]) -> Steps:
    return [[Permute([d % len(shape) for d in dims])]]


def _transpose(shape: Shape, results: list[Shape], first: int = 0, second: int = -1) -> Steps:
    order = list(range(len(shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return [[Permute(order)]]


def _slice(
    shape: Shape, results: list[Shape], dim: int = 0, start: int | None = None, end: Any = None, step: int = 1
) -> Steps:
    first = slice(start, end, step).indices(shape[dim])[0]
    return [[Slice(dim % len(shape), first, results[0][dim], step)]]


def _select(shape: Shape, results: list[Shape], dim: int, index: int) -> Steps:
    return [[Slice(dim % len(shape), index % shape[dim], 1), Reshape(results[0])]]


def _split(shape: Shape, results: list[Shape], sizes: Any, dim: int = 0) -> Steps:
    lengths = [result[dim] for result in results]
    starts = accumulate(lengths, initial=0)
    return [[Slice(dim % len(shape), start, n)] for start, n in zip(starts, lengths, strict=False)]


def _unbind(shape: Shape, results: list[Shape], dim: int = 0) -> Steps:
    return [[Slice(dim % len(shape), i, 1), Reshape(result)] for i, result in enumerate(results)]


VIEWS: dict[str, Callable[..., Steps]] = {
    **dict.fromkeys(["view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["alias", "detach"], _reshape),
    **dict.fromkeys(["split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"], _split),
    "expand": _expand,
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    "view_as_real": lambda *_: [[AsReal()]],
    "view_as_complex": lambda *_: [[AsComplex()]],
}
