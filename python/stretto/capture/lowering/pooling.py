"""Pooling. A small window is a pointwise program over shifted slices of the input."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from stretto.capture.exceptions import Unsupported
from stretto.capture.lowering.builder import Spec, Value
from stretto.capture.lowering.programs import emit
from stretto.capture.lowering.reductions import combine, reduce
from stretto.capture.lowering.registry import Call, lowers

MAX_WINDOW = 27


def _pool(call: Call, operator: str, x: Value, count: int, *geometry: Sequence[int]) -> Value:
    """`geometry` holds the window's size, stride, padding and dilation."""
    window, stride, padding, dilation = ([*each] * (count // len(each)) for each in geometry)
    if math.prod(window) > MAX_WINDOW or not x.dtype.is_floating_point:
        raise Unsupported(f"no kernel for pooling integers, or more than {MAX_WINDOW} elements at once")
    g, lengths = call.g, call.result.shape[-count:]
    spans = [
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(lengths, stride, window, dilation, strict=True)
    ]
    after = [max(span - p - size, 0) for span, p, size in zip(spans, padding, x.shape[-count:], strict=True)]
    x = g.pad(x, padding, after, 0 if operator == "add" else -math.inf)
    parts = []
    for taps in itertools.product(*map(range, window)):
        part = x
        for d, tap in enumerate(taps):
            part = g.slice(part, x.rank - count + d, tap * dilation[d], lengths[d], stride[d])
        parts.append(part)
    return combine(g, operator, parts, torch.promote_types(x.dtype, torch.float32))


@lowers("max_pool1d", "max_pool2d", "max_pool3d")
def _max_pool(
    call: Call,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Value:
    largest = _pool(call, "maximum", x, _count(call), window, stride or window, padding, dilation)
    return call.g.cast(largest, x.dtype)


@lowers("avg_pool2d", "avg_pool3d")
def _average_pool(
    call: Call,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    count = _count(call)
    total = _pool(call, "add", x, count, window, stride or window, padding, (1,))
    # Windows at the edges have their own divisors, which pooling ones reveals.
    ones = torch.ones((1, *x.shape[-count:]), dtype=torch.float64, device="cpu")
    pool = functional.avg_pool2d if count == 2 else functional.avg_pool3d
    sums, means = (
        pool(
            ones, list(window), list(stride or window), list(padding), ceil_mode, count_include_pad, divisor
        )[0]
        for divisor in (1, divisor_override)
    )
    divisors = call.g.constant((sums / means).round().to(total.dtype))
    result = Spec(total.shape, x.dtype)
    return emit(call.g, ("div", total, divisors), [total, divisors], result, lambda t, d: t / d)


def _count(call: Call) -> int:
    """Of the pooled dimensions, which the operator's name ends with."""
    return int(call.op.overloadpacket.__name__[-2])  # type: ignore[attr-defined]


@lowers("adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _global_pool(call: Call, x: Value, size: Sequence[int]) -> Value:
    count = _count(call)
    if call.result.shape[-count:] != (1,) * count:
        raise Unsupported("no kernel for adaptive pooling")
    return reduce(call, "mean", x, range(-count, 0))
