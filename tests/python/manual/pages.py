"""The blocks, links and headings of a page, as CommonMark with GitHub's tables reads them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md")),
]


class Block(NamedTuple):
    page: str
    line: int  # of the opening fence
    language: str  # empty if it names none, or is only indented
    code: str

    @property
    def place(self):
        return f"{self.page}:{self.line}"


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _spans(page):
    return [span for token in _tokens(page) for span in token.children or ()]


def blocks(page, *languages):
    """All of them, or those of some languages."""
    found = [
        Block(page, token.map[0] + 1, token.info.strip(), token.content)
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in found if not languages or block.language in languages]


def inline_code(page):
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def links(page):
    """The targets of links and pictures."""
    return [target for span in _spans(page) if (target := span.attrGet("href") or span.attrGet("src"))]


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(span.content for span in tokens[index + 1].children)
            name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found
