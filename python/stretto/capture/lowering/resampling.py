"""Operators whose pixels are copies of others: nearest-neighbour resizing, and padding from the image."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stretto.capture.exceptions import Unsupported
from stretto.capture.lowering.builder import Spec, Value
from stretto.capture.lowering.registry import Call, lowers

MAX_SIDE = 1 << 22  # each side has a table


def _resample(call: Call, x: Value, count: int, table: Callable[[int, int, int], Any]) -> Value:
    """`table` gives the sources along one of the last `count` dimensions, from its number and its sizes."""
    before, after = x.shape[-count:], call.result.shape[-count:]
    if max(after) > MAX_SIDE:
        raise Unsupported(f"no kernel that resamples to more than {MAX_SIDE:,} along a side")
    tables = [np.zeros(1, np.int64)] * (count == 1)
    tables += [table(*each).astype(np.int64) for each in zip(range(count), before, after, strict=True)]
    leading = (1, *x.shape[:-count])[-2:]
    image = call.g.reshape(x, (*leading, *(1,) * (count == 1), *before))

    result = Spec((*leading, *map(len, tables)), x.dtype)
    original, shape = call.bind()[1], x.shape

    def pick(tensor: torch.Tensor) -> torch.Tensor:
        return original(tensor.reshape(shape)).reshape(result.shape)

    resampled = call.g.node("resample", [image], result, pick, sources=np.concatenate(tables).tolist())
    return call.g.reshape(resampled, call.result.shape)


def _nearest_sources(size: int, output: int, factor: float | None, centred: bool) -> Any:
    step = np.float32(1 / factor) if factor else np.float32(size) / np.float32(output)
    if centred:
        positions = (np.arange(output) + 0.5) * float(step)
        rounded = not float(step * 256).is_integer() or size > 1 << 14
        disputed = rounded and np.abs(positions - positions.round()).min() < size * 2.0**-21
    else:
        positions = np.arange(output, dtype=np.float32) * step
        disputed = False
    if disputed or (output in (size, 2 * size) and step != size / output):
        raise Unsupported(f"PyTorch's kernels differ on resizing from {size} to {output} by {1 / step:g}")
    return np.minimum(np.floor(positions), size - 1)


def _nearest(centred: bool) -> Callable[..., Value]:
    def lower(call: Call, x: Value, size: Sequence[int], *given: float | None) -> Value:
        factors = [*given, None, None, None]
        return _resample(call, x, len(size), lambda d, a, b: _nearest_sources(a, b, factors[d], centred))

    return lower


def _padding(fold: Callable[[Any, int], Any]) -> Callable[..., Value]:
    def lower(call: Call, x: Value, amounts: Sequence[int]) -> Value:
        if min(amounts) < 0:
            raise Unsupported("no kernel for negative padding")
        before = amounts[-2::-2]
        return _resample(call, x, len(before), lambda d, a, b: fold(np.arange(b) - before[d], a - 1))

    return lower


for _count in "123":
    lowers(f"upsample_nearest{_count}d.default")(_nearest(centred=False))
    lowers(f"_upsample_nearest_exact{_count}d.default")(_nearest(centred=True))
    lowers(f"replication_pad{_count}d.default")(_padding(lambda at, last: at.clip(0, last)))
    lowers(f"reflection_pad{_count}d.default")(_padding(lambda at, last: last - abs(last - abs(at))))
