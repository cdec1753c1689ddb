"""Rivals that take turns in one process, so that a machine's drifting speed favours none."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def one_round(calls: Mapping[str, Callable[[], object]], index: int) -> dict[str, float]:
    """The seconds of one call of each. The order reverses every round."""
    return {name: timed(calls[name]) for name in (reversed(list(calls)) if index % 2 else calls)}


def by_rival(rounds: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def fastest(seconds: Mapping[str, Sequence[float]]) -> str:
    """By their medians. The best of each round would add up several rivals' luck."""
    return min(seconds, key=lambda name: median(seconds[name]))


def ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    """The median of the rounds' own ratios."""
    return median(a / b for a, b in zip(slow, fast, strict=True))


def duration(seconds: Sequence[float]) -> str:
    """The median, for a table."""
    middle = median(seconds)
    return f"{middle:.2f} s" if middle >= 1 else f"{middle * 1e3:#.3g}".rstrip(".") + " ms"
