"""Times rivals in turns, so that a machine's drifting speed favours none."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A shorter call is repeated for this long in each round.
_SAMPLE_SECONDS = 0.1
# A call this long gains nothing from a warm cache, so its first run counts.
_LONG_SECONDS = 1.0


@dataclass(frozen=True)
class Run:
    quick: bool
    threads: int
    rounds: int
    fma_peak: float  # in FLOP/s

    def interleaved(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
        """The seconds of one call of each, in each round. The order reverses every round."""
        seconds: dict[str, list[float]] = {name: [] for name in calls}
        repeats: dict[str, int] = {}
        for index in range(self.rounds):
            for name in reversed(list(calls)) if index % 2 else calls:
                if name not in repeats:
                    first = _time(calls[name], 1)
                    repeats[name] = 1 if self.quick else math.ceil(_SAMPLE_SECONDS / max(first, 1e-6))
                    if first >= _LONG_SECONDS:
                        seconds[name].append(first)
                        continue
                seconds[name].append(_time(calls[name], repeats[name]))
        return seconds


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
