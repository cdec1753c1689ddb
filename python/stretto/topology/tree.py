"""An outline as text."""

from collections.abc import Iterator, Sequence

from stretto.topology.outline import Box

# A branch, the last branch, and what runs below the first.
LINES = ("├─ ", "└─ ", "│  ")
ASCII = ("|- ", "`- ", "|  ")


def _lines(box: Box, marks: Sequence[str], branch: str, margin: str) -> Iterator[str]:
    yield branch + box.title + (": " + ", ".join(box.details) if box.details else "")
    for child in box.children:
        is_last = child is box.children[-1]
        yield from _lines(child, marks, margin + marks[is_last], margin + ("   " if is_last else marks[2]))


def draw(box: Box, table: Sequence[str], marks: Sequence[str] = LINES) -> str:
    return "\n".join([*_lines(box, marks, "", ""), *([""] if table else []), *table, ""])
