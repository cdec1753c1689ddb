"""Collects the timed calls of all threads while a `stretto.profile` is open."""

import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stretto.base.locks import fork_safe_lock
from stretto.base.work import Work

# A step costs 8 bytes in memory and about 400 in the file, and Perfetto has to load that in a browser.
MAX_STEPS = 500_000
COMPILATION = "compilation"  # the detail of a recording or a planning
COMMUNICATION = "communication"  # in place of a refusal, for a wait or a transfer between ranks


class Call(NamedTuple):
    component: str
    scope: str  # to which those of the steps are relative
    steps: Sequence[Work]  # shared with the plan
    times: Sequence[float]
    start: float
    end: float


class Trace:
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.calls: dict[tuple[int, str], list[Call]] = {}  # by the thread's id and name
        self.steps = 0
        self.dropped_steps = 0


# Replaced rather than changed, so that a call can test it without the lock.
traces: tuple[Trace, ...] = ()
_lock = fork_safe_lock()


@contextmanager
def collecting(trace: Trace) -> Iterator[None]:
    global traces
    with _lock:
        traces += (trace,)
    try:
        yield
    finally:
        with _lock:
            traces = tuple(each for each in traces if each is not trace)


def add(component: str, scope: str, steps: Sequence[Work], times: Sequence[float], start: float) -> None:
    call = Call(component, scope, steps, array("d", times), start, time.perf_counter())
    thread = (threading.get_native_id(), threading.current_thread().name)
    with _lock:
        for trace in traces:
            if not steps or start < trace.start:
                continue
            if trace.dropped_steps or trace.steps + len(steps) > MAX_STEPS:
                trace.dropped_steps += len(steps)
            else:
                trace.steps += len(steps)
                trace.calls.setdefault(thread, []).append(call)
