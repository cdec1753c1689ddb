"""The few things that a lower part of the package needs from a higher one, which it must not import.

`stretto/__init__.py` says where each is, and it is loaded when it is first asked for.
"""

from importlib import import_module

TYPE_CHECKING = False  # `import stretto` runs this file, and importing typing would double its time
if TYPE_CHECKING:
    from typing import Any

HOMES: dict[str, str] = {}  # each as "module:name"


def find(role: str) -> "Any":
    module, _, name = HOMES[role].partition(":")
    return getattr(import_module(module), name)
