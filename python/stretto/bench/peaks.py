"""The rates of the CPU's multiplying instructions, in G operations a second, and work as a share of them.

Other tenants can halve a rate within minutes, so each is measured just before and after the work.
"""

from collections.abc import Iterable, Mapping

from stretto import _core

Peaks = Mapping[str, float]

# What PyTorch's products of each type are set against. Stretto has no measure of fp16 instructions.
OF_DTYPE = {"float32": "float32", "bfloat16": "bf16", "float16": "float32"}
# What does the work of an arithmetic that the CPU lacks.
_WIDER = {"int8": "int16", "int16": "float32", "bf16": "float32"}


def measure(arithmetics: Iterable[str], threads: int) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name in arithmetics:
        while name not in peaks:
            if rate := _core.measure_peak(name, threads):
                peaks[name] = rate
            else:
                name = _WIDER[name]
    return peaks


def between(before: Peaks, after: Peaks) -> dict[str, float]:
    return {name: (before[name] + after[name]) / 2 for name in before}


def stand_in(name: str, peaks: Peaks) -> str:
    """The arithmetic itself, or the one that `measure` found in its place."""
    return name if name in peaks else stand_in(_WIDER[name], peaks)


def least_seconds(flops: Mapping[str, float], peaks: Peaks) -> float:
    """The time of that much of each arithmetic at its peak. Over the time taken, it is the share of peak."""
    return sum(count / (peaks[stand_in(name, peaks)] * 1e9) for name, count in flops.items())


def foremost(flops: Mapping[str, float], peaks: Peaks) -> str:
    """The arithmetic that does most of them."""
    return stand_in(max(flops, key=flops.__getitem__), peaks)
