"""An outline as nested boxes. Names only ever become the text of an element."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from stretto.topology.outline import Box

_FONT_SIZE = 12
_LETTER_WIDTH = 7.3  # monospaced fonts advance by 0.6 of their size
_LINE = 16
_GAP = 8
_WIDTH = 1200  # past which a row of boxes wraps
_FILLS = {
    "machine": "#ffffff",
    "socket": "#e6e8eb",
    "numa": "#f6f1e3",
    "cache": "#fbe3c4",
    "core": "#ffffff",
    "bridge": "#e9e3f5",
    "accelerator": "#cfeccf",
    "card": "#cfe3f8",
    "other": "#f2f2f2",
}


@dataclass(frozen=True)
class _Layout:
    box: Box
    width: int
    height: int
    children: list[tuple[int, int, "_Layout"]]


def _text_width(lines: Sequence[str]) -> int:
    letters = (sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in line) for line in lines)
    return math.ceil(_LETTER_WIDTH * max(letters, default=0))


def _is_device(box: Box) -> bool:
    return box.kind in ("bridge", "accelerator", "card", "other")


def _lay_out(box: Box, room: int) -> _Layout:
    lines = [box.title, *box.details]
    width, x = _text_width(lines) + 2 * _GAP, _GAP
    y = height = _LINE * len(lines) + _GAP + _GAP // 2
    placed: list[tuple[int, int, _Layout]] = []
    for child in (_lay_out(each, room - 2 * _GAP) for each in box.children):
        if placed and (x + child.width > room or _is_device(child.box) != _is_device(placed[-1][2].box)):
            x, y = _GAP, height
        placed.append((x, y, child))
        x += child.width + _GAP
        width, height = max(width, x), max(height, y + child.height + _GAP)
    return _Layout(box, width, height, placed)


def _add(svg: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> None:
    names = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(svg, tag, names).text = text


def _paint(svg: ElementTree.Element, layout: _Layout, x: int, y: int) -> None:
    box = layout.box
    _add(
        svg,
        "rect",
        x=x,
        y=y,
        width=layout.width,
        height=layout.height,
        rx=4,
        fill=_FILLS[box.kind],
        stroke="#7b828a",
    )
    for index, line in enumerate([box.title, *box.details]):
        _add(
            svg,
            "text",
            line,
            x=x + _GAP,
            y=y + _LINE * (index + 1) + 1,
            font_weight="normal" if index else "bold",
        )
    for left, top, child in layout.children:
        _paint(svg, child, x + left, y + top)


def draw(box: Box, table: Sequence[str]) -> str:
    layout = _lay_out(box, _WIDTH)
    width = max(layout.width, _text_width(table)) + 2 * _GAP
    height = layout.height + _LINE * len(table) + 3 * _GAP
    svg = ElementTree.Element(
        "svg",
        {
            "xmlns": "http://www.w3.org/2000/svg",
            "width": str(width),
            "height": str(height),
            "viewBox": f"0 0 {width} {height}",
            "font-family": "DejaVu Sans Mono, Menlo, Consolas, monospace",
            "font-size": str(_FONT_SIZE),
            "xml:space": "preserve",
        },
    )
    _add(svg, "title", "Topology")
    _add(svg, "rect", width=width, height=height, fill="#ffffff")
    _paint(svg, layout, _GAP, _GAP)
    for index, line in enumerate(table, 1):
        _add(svg, "text", line, x=_GAP, y=layout.height + 2 * _GAP + _LINE * index)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="us-ascii").decode() + "\n"
