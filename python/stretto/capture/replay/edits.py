"""Changes that a `forward` makes to the lists and dicts among its arguments. A replay makes them too."""

from collections.abc import Sequence
from operator import is_
from typing import Any

from stretto.capture.guards.writes import Writes


def contents_of(container: Any) -> list[Any]:
    """A list's items, or a dict's keys and values in turn."""
    return [part for item in container.items() for part in item] if type(container) is dict else [*container]


def fill(container: Any, contents: Sequence[Any]) -> None:
    if type(container) is dict:
        container.clear()
        container.update(zip(contents[::2], contents[1::2], strict=True))
    else:
        container[:] = contents


class Edits:
    def __init__(self, containers: Sequence[Any], writes: Writes) -> None:
        self._writes = writes
        self._before = [(container, contents_of(container)) for container in containers]

    def made(self) -> list[Any]:
        """The containers that have changed."""
        return [container for container, _ in self._changed()]

    def undo(self) -> None:
        for container, before in self._changed():
            fill(container, before)

    def _changed(self) -> list[tuple[Any, list[Any]]]:
        return [each for each in self._before if _differs(*each) and self._writes.covers_argument(each[0])]


def _differs(container: Any, before: list[Any]) -> bool:
    now = contents_of(container)
    return len(now) != len(before) or not all(map(is_, now, before))
