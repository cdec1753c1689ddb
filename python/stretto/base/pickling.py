"""Pickles name `stretto.unpickle` and plain values, so that they outlast any change to private names."""

import dataclasses
from typing import Any, ClassVar

from stretto.base import providers

VERSION = 2  # those of version 1 name private classes; see `stretto/migration.py`


def unpickle(version: int, kind: str, fields: dict[str, Any]) -> Any:
    """Rebuilds a part of a pickled compiled module. `pickle` calls this; programs have no need to."""
    if version != VERSION or kind not in providers.HOMES:
        raise ValueError(
            f"this Stretto reads pickles of version {VERSION} or older; got a {kind!r} of version {version}. "
            "Upgrade Stretto"
        )
    return providers.find(kind)(**fields)


unpickle.__module__ = "stretto"


def reduce(kind: str, /, **fields: Any) -> tuple[Any, ...]:
    """The result of a `__reduce__`. The fields are the keywords of that kind's provider."""
    return unpickle, (VERSION, kind, fields)


class ByFields:
    """For a dataclass. Its fields' names are part of the stored format."""

    KIND: ClassVar[str]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return reduce(self.KIND, **{each.name: getattr(self, each.name) for each in dataclasses.fields(self)})
