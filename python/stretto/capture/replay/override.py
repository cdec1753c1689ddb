"""Changes to what a compiled module computes, which hold whether or not its call is replayed.

An override is Python that a wrapper runs around the module's own `forward`, so a recording includes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import nn

from stretto.base.stats import Stats


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stats: Stats
    scope: str
    strict: bool
    precision: str


class Override(ABC):
    """Part of the options of a module and its descendants. Equal ones share recordings."""

    @abstractmethod
    def members(self, module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
        """The descendants, with their paths, whose calls have to pass through `run`."""

    @abstractmethod
    def entered(self, call: Call) -> AbstractContextManager[Call]:
        """Surrounds a call, outside any recording of it. Gives the call to make."""

    @abstractmethod
    def situation(self, module: nn.Module) -> Hashable:
        """All that `run` depends on at this moment, other than the call and the module's state."""

    @abstractmethod
    def run(self, call: Call, forward: Callable[..., Any]) -> Any:
        """Calls `forward`, on real tensors or fake ones."""
