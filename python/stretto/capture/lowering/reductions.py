"""Sums, means, norms, extremes and softmax. The IR works on the last dimension, so others are moved there."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from stretto.base import devices
from stretto.capture.exceptions import Unsupported
from stretto.capture.lowering.builder import Builder, Spec, Value
from stretto.capture.lowering.movement import gather
from stretto.capture.lowering.programs import Expression, emit, is_integral
from stretto.capture.lowering.registry import Call, lowers

_CLOSURES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sum": lambda t: t.sum(-1, dtype=t.dtype),
    "mean": lambda t: t.mean(-1),
    "argmax": lambda t: t.argmax(-1),
}
# A sum of this few numbers would leave most of a vector idle, so it adds slices instead.
MAX_SLICED = 4
# The search for an extreme is not vectorised. Masks and token ids stay below this.
MAX_SEARCHED = 1 << 16


def combine(g: Builder, operator: str, parts: Sequence[Value], dtype: torch.dtype) -> Value:
    """The "add" or the "maximum" of values of one shape."""
    expression: Expression = functools.reduce(lambda a, b: (operator, a, b), list[Expression](parts))
    join = torch.add if operator == "add" else torch.maximum

    def closure(*tensors: torch.Tensor) -> torch.Tensor:
        return functools.reduce(join, (t.to(dtype) for t in tensors))

    return emit(g, expression, parts, Spec(parts[0].shape, dtype), closure)


def _as_rows(g: Builder, x: Value, dims: Sequence[int] | None) -> Value:
    """With `dims`, or all dimensions if there are none, merged into a last one."""
    reduced = sorted(d % x.rank for d in dims) if dims and x.rank else list(range(x.rank))
    kept = [d for d in range(x.rank) if d not in reduced]
    shape = (*(x.shape[d] for d in kept), math.prod(x.shape[d] for d in reduced))
    return g.reshape(g.permute(x, kept + reduced), shape)


def reduce(
    call: Call, kind: str, x: Value, dims: Sequence[int] | None, dtype: torch.dtype | None = None
) -> Value:
    """Reduces over `dims`, or over everything if there are none, to the call's dtype unless given another."""
    g, dtype = call.g, dtype or call.result.dtype
    rows = _as_rows(g, x, dims)
    outer, count = rows.shape[:-1], rows.shape[-1]
    if kind == "argmax" or not 0 < count <= MAX_SLICED or dtype == torch.bool:
        result = g.node("reduce", [rows], Spec(outer, dtype), _CLOSURES[kind], kind=kind)
    else:
        wide = dtype if is_integral(dtype) else torch.promote_types(dtype, torch.float32)
        result = combine(g, "add", [g.slice(rows, len(outer), i, 1) for i in range(count)], wide)
        # Not a cast: that would round a half type, and x - x.mean() would be left with x's rounding error.
        if kind == "mean":
            result = emit(
                g,
                ("div", result, count),
                [result],
                Spec(result.shape, dtype),
                lambda t: (t / count).to(dtype),
            )
        elif wide != dtype:
            result = emit(g, result, [result], Spec(result.shape, dtype), lambda t: t.to(dtype))
    return g.reshape(result, call.result.shape)


def _arithmetic(kind: str) -> Callable[..., Value]:
    def lower(
        call: Call, x: Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: object = None
    ) -> Value:
        if x.dtype.is_complex or call.result.dtype.is_complex:
            raise Unsupported(f"no kernel for the {kind} of complex numbers")
        return reduce(call, kind, call.g.cast(x, call.result.dtype), dim)

    return lower


lowers("sum.default", "sum.dim_IntList")(_arithmetic("sum"))
lowers("mean.default", "mean.dim")(_arithmetic("mean"))


@lowers("linalg_vector_norm")
def _vector_norm(
    call: Call,
    x: Value,
    order: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Value:
    if order != 2 or x.dtype.is_complex:
        raise Unsupported("no kernel for norms other than the Euclidean one of real numbers")
    wide = torch.promote_types(call.result.dtype, torch.float32)
    squares = emit(call.g, ("mul", x, x), [x], Spec(x.shape, wide), lambda t: t.to(wide).square())
    total = reduce(call, "sum", squares, dim, wide)
    return emit(call.g, ("sqrt", total), [total], call.result, torch.sqrt)


def _quantifier(test: str) -> Callable[..., Value]:
    """Counts the elements that are, or are not, zero. A count in float32 is never falsely zero."""

    def lower(call: Call, x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
        if dim is not None and not isinstance(dim, int) and not dim:
            raise Unsupported("no kernel for a reduction over no dimension")
        compare = getattr(torch, test)
        flags = emit(call.g, (test, x, 0), [x], Spec(x.shape, torch.bool), lambda t: compare(t, 0))
        dims = [dim] if isinstance(dim, int) else dim
        count = reduce(call, "sum", call.g.cast(flags, torch.float32), dims, torch.float32)
        return emit(call.g, (test, count, 0), [count], call.result, lambda t: compare(t, 0))

    return lower


lowers("any.default", "any.dim", "any.dims")(_quantifier("ne"))
lowers("all.default", "all.dim", "all.dims")(_quantifier("eq"))


@lowers("argmax")
def _argmax(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if x.dtype == torch.bool:
        raise TypeError("argmax does not take bool")
    return reduce(call, "argmax", x, None if dim is None else [dim])


def _extreme(name: str) -> Callable[..., list[Value]]:
    """Finds the first largest or smallest element and copies it, which is exact in every dtype."""

    def lower(
        call: Call, x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False
    ) -> list[Value]:
        g, size = call.g, math.prod(x.shape)
        if g.device != devices.CPU or size == 0 or x.dtype == torch.float64 or x.dtype.is_complex:
            raise Unsupported(f"no kernel for {name}")
        if size > MAX_SEARCHED:
            raise Unsupported(f"PyTorch is faster for the {name} of this many numbers")
        rows = _as_rows(g, x, [dim] if isinstance(dim, int) else dim)
        rows = g.reshape(rows, (size // rows.shape[-1], rows.shape[-1]))
        keys = g.cast(rows, torch.int64 if is_integral(x.dtype) else torch.float32)
        if name == "min" and is_integral(x.dtype):  # the least integer has no negative
            keys = emit(g, ("sub", -1, keys), [keys], Spec(keys.shape, keys.dtype), torch.bitwise_not)
        elif name == "min":
            keys = emit(g, ("neg", keys), [keys], Spec(keys.shape, keys.dtype), torch.neg)
        found = g.node(
            "reduce", [keys], Spec(rows.shape[:1], torch.int64), _CLOSURES["argmax"], kind="argmax"
        )
        values = gather(g, rows, [g.constant(torch.arange(rows.shape[0], device="cpu")), found], wrap=True)
        return [g.reshape(each, call.result.shape) for each in (values, found)[: len(call.results)]]

    return lower


lowers("max.default", "max.dim", "amax.default")(_extreme("max"))
lowers("min.default", "min.dim", "amin.default")(_extreme("min"))


@lowers("_softmax")
def _softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    if x.rank == 0 or half_to_float or not x.dtype.is_floating_point:
        raise Unsupported("no kernel for the softmax of a scalar, or into another dtype")
    order = list(range(x.rank))
    order[dim], order[-1] = order[-1], order[dim]
    rows = call.g.permute(x, order)
    result = call.g.node("softmax", [rows], Spec(rows.shape, x.dtype), lambda t: t.softmax(-1))
    return call.g.permute(result, order)
