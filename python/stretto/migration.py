"""Loads the pickles of version 1, which name classes in modules that have since moved."""

import sys

from stretto.base import providers

# Each old module, with the kind that each of its classes is now.
_MOVED = {
    "stretto.capture.ledger": {"Ledger": "statistics"},
    "stretto.capture.options": {"Options": "options"},
    "stretto.attention.steering": {},
    "stretto.attention.steering.choice": {"Choice": "attention choice"},
    "stretto.attention.steering.course": {"Settings": "attention settings"},
    "stretto.attention.steering.guide": {"Guide": "attention override"},
}


class _Moved(type(sys)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> object:
        kinds = _MOVED[str(self.__name__)]
        if name not in kinds:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return providers.find(kinds[name])


def install() -> None:
    for name in _MOVED:
        sys.modules.setdefault(name, _Moved(name))
