"""Tells a recording's changes to Python state from those that other threads make at the same time."""

import threading
from collections.abc import Iterable

from stretto.capture.guards.code import Names

_DICTS_OF_ATTRIBUTES = frozenset(
    {"__dict__", "vars", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
)


class Writes:
    """All that the code which has run could have written. It errs towards too much."""

    def __init__(self) -> None:
        self.assigned: set[str] = set()
        self.any_attribute = False  # one was assigned by a computed name
        self.mutated: set[int] = set()  # the ids of containers whose methods changed them
        self._holders: set[str] = set()  # the names by which code that assigns items may know a container
        self._mentioned: set[str] = set()
        self._edits_arguments = False
        self._had_company = threading.active_count() > 1

    @property
    def is_alone(self) -> bool:
        return not self._had_company and threading.active_count() == 1

    def add(self, names: Names, caller: Names) -> None:
        self.assigned |= names.assigned
        self._mentioned |= names.mentioned
        self._edits_arguments |= names.assigns_items or names.updates
        if names.assigns_items:
            self._holders |= names.mentioned | caller.mentioned
            self.any_attribute |= not _DICTS_OF_ATTRIBUTES.isdisjoint(names.mentioned)

    def covers_attribute(self, name: object) -> bool:
        return self.is_alone or self.any_attribute or name in self.assigned

    def covers_container(self, container: object, names: Iterable[str]) -> bool:
        """`names` are the last steps of the path to it."""
        if self.is_alone or id(container) in self.mutated:
            return True
        return any(name in self._holders or name in self.assigned for name in names)

    def covers_names(self, names: Iterable[str]) -> bool:
        """For what can be written in ways that the code does not show, such as an array."""
        return self.is_alone or not self._mentioned.isdisjoint(names)

    def covers_argument(self, container: object) -> bool:
        return self.is_alone or self._edits_arguments or id(container) in self.mutated
