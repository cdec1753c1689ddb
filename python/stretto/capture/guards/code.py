"""What a piece of Python code can read and write, judged by the names in it."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_ASSIGNMENTS = frozenset(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")
)
_ITEM_ASSIGNMENTS = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})


class Names(NamedTuple):
    globals: tuple[str, ...]
    mentioned: frozenset[str]  # all but its locals, with the strings that could be passed to getattr
    imports: tuple[str, ...]  # as written, without leading dots
    assigned: frozenset[str]  # attributes, globals and cells
    assigns_items: bool  # as in `x[i] = y`
    updates: bool  # as in `x += y`


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Covers the functions and comprehensions nested in `code` too."""
    steps: list[dis.Instruction] = []
    mentioned = set(code.co_freevars)
    pending = [code]
    while pending:
        current = pending.pop()
        steps += dis.get_instructions(current)
        pending += [constant for constant in current.co_consts if isinstance(constant, CodeType)]
        mentioned.update(current.co_names)
        mentioned.update(c for c in current.co_consts if isinstance(c, str) and c.isidentifier())
    return Names(
        tuple(sorted({each.argval for each in steps if each.opname.endswith("_GLOBAL")})),
        frozenset(mentioned),
        tuple(each.argval for each in steps if each.opname == "IMPORT_NAME"),
        frozenset(each.argval for each in steps if each.opname in _ASSIGNMENTS),
        any(each.opname in _ITEM_ASSIGNMENTS for each in steps),
        any(map(_is_update, steps)),
    )


def _is_update(step: dis.Instruction) -> bool:
    return step.opname.startswith("INPLACE_") or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
