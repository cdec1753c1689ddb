"""Waits and transfers as steps of a trace, for both transports."""

import time

from stretto.base import tracing
from stretto.base.work import Work


def step(name: str, detail: str) -> Work:
    return Work(name, detail, "", True, tracing.COMMUNICATION, 0, 0, 0)


def record(call: str, name: str, detail: str, start: float) -> None:
    """Takes a step that has just ended, and began at `start` by `time.perf_counter`."""
    if tracing.traces:
        tracing.add("ep", call, [step(name, detail)], [time.perf_counter() - start], start)
