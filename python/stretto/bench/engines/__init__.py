"""The ways to run a part. Each module here defines `ENGINE`, a subclass of `Engine`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from stretto.bench.job import Job

# Returns once its output is complete, and leaves it where it was computed.
Call = Callable[[], Any]


class Engine(ABC):
    """One part of the model in one row's engine. Loading PyTorch's weights belongs in `__init__`, untimed."""

    def __init__(self, job: Job, part: str) -> None:
        self.job = job
        self.part = part

    @classmethod
    def export(cls, job: Job, part: str) -> list[dict[str, Any]]:
        """Converts the model into the cache unless it is there, and returns the entries' records.

        Each has the "seconds" that it took. This runs in a process of its own, so that its memory does not
        count against the engine.
        """
        return []

    @abstractmethod
    def start(self) -> Call:
        """Does what the engine needs before its first call. Timed as part of the first result."""

    @abstractmethod
    def arithmetic(self) -> dict[str, float]:
        """The share of its products in each arithmetic of `peaks`. Asked after the first call."""

    def cold_seconds(self, seconds: float) -> float:
        """Given this process's time for `start` and the first call, that time with an empty cache."""
        return seconds

    def to_array(self, output: Any) -> np.ndarray:
        """A call's output on the host. Not timed."""
        return output if self.job.on_cpu else output.cpu().float().numpy()

    def before_timed_calls(self) -> None:  # noqa: B027
        """Marks the start of the timed calls."""

    def details(self, calls: int) -> dict[str, Any] | None:
        """What the engine can tell about the timed calls."""
        return None


def engine_of(job: Job) -> type[Engine]:
    return importlib.import_module(f"{__name__}.{job.row.engine}").ENGINE
