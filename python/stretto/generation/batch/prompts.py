"""The prompts file: plain text, a table with a header, or JSON."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from stretto.base.errors import UsageError
from stretto.base.messages import warn

MOST_BYTES = 256 << 20
MOST_PROMPTS = 999_999
LONGEST_PROMPT = 20_000
SEEDS = 2**64

# Each field's names, in order of preference, without case, spaces or punctuation.
_NAMES = {
    "prompt": ("prompt", "prompts", "positiveprompt", "caption", "text"),
    "negative_prompt": ("negativeprompt", "negativeprompts", "negative"),
    "seed": ("seed",),
}
_DELIMITERS = ",;\t|"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# A control character, and so in no prompt.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_LINES = 20
# Around a list that was pasted from a chat.
_FENCE = re.compile(r"\A```\w*(?=\n)|(?<=\n)```\s*\Z")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
# An object, or a list of objects or strings. Prompts hold brackets too: "[oil] a {red|blue} fox".
_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"')
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Row = tuple[int, list[tuple[str, Any]]]  # a line, and the names and values that start on it


class BadFile(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"line {line}: {problem}")


@dataclass(frozen=True)
class Prompt:
    line: int
    text: str
    negative: str | None = None
    seed: int | None = None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:60] + "..."


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return (
        (line, content.strip("\n")) for line, content in enumerate(io.StringIO(text), 1) if content.strip()
    )


def _decode(data: bytes, given: str | None) -> str:
    """The text, with every line ending in a line feed."""
    found = json.detect_encoding(data)
    encoding = found if given is None or found in ("utf-8-sig", "utf-16", "utf-32") else given
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise BadFile(
            f"must be text in {encoding.upper()} ({error}); save it as UTF-8 text or CSV, or give its "
            "--encoding, such as cp1252, cp1250 or gbk"
        ) from None
    # Joined files keep their byte order marks, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if control := _CONTROL.search(text):
        raise BadFile(
            f"must be text; got the character {control[0]!r}", text.count("\n", 0, control.start()) + 1
        )
    return text


def _words(content: str) -> list[str]:
    """The cells of a line that might be a header."""
    return [_plain(cell) for cell in re.split(f"[{_DELIMITERS}]", content)]


def _header(text: str, note: Callable[[str], None]) -> tuple[int, str] | None:
    """The first of the lines that name the most fields. A title may stand above it."""
    top = list(islice(_lines(text), _MOST_TITLE_LINES + 1))
    if not top:
        return None
    fields = {
        (line, content): sum(not set(names).isdisjoint(_words(content)) for names in _NAMES.values())
        for line, content in top
        # Below the first line, a cell such as "text" is more likely a negative prompt than a name.
        if any(
            word in _NAMES["prompt"] and (line == top[0][0] or "prompt" in word) for word in _words(content)
        )
    }
    if not fields:
        raise BadFile(
            "must be a header with a column named prompt; for a prompt a line, name the file .txt", top[0][0]
        )
    line, content = max(fields, key=fields.__getitem__)
    for other, row in fields:
        if other > line and len(_words(content)) == 1 < len(_words(row)) and not _QUOTED.fullmatch(row):
            raise BadFile(
                "may be a header or a prompt; delete the lines above it, or put it in quotes", other
            )
    if line > top[0][0]:
        note(f"has its header on line {line}; the lines above it were skipped")
    return line, content


def _as_typed(content: str, delimiter: str) -> list[str] | None:
    """The cells of a line in which one only begins with a quotation. Commas would leave that ambiguous."""
    cells = [cell.strip() for cell in content.split(delimiter)]
    if delimiter not in ("\t", _NO_DELIMITER) or any(
        cell[:1] == '"' and cell.count('"') % 2 for cell in cells
    ):
        return None
    return [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _swallows_rows(cells: list[str], lines: list[str], delimiter: str, header: list[str]) -> bool:
    """Whether stray quotes, as in `"Starry night` and `a ruler, 12"`, seem to have made one cell of rows."""
    if not any("\n" in cell and delimiter in cell for cell in cells):
        return False
    rows = [dict(zip(header, each.split(delimiter), strict=False)) for each in lines if each.strip()]
    return delimiter == "\t" or all(row.get("seed", "").strip().isdigit() for row in rows)


def _table(text: str, start: int, content: str) -> Iterator[Row]:
    delimiter = max(_DELIMITERS, key=content.count) if len(_words(content)) > 1 else _NO_DELIMITER
    names = next(csv.reader([content[:LONGEST_PROMPT]], delimiter=delimiter, skipinitialspace=True))
    # Spaces after a closing quote are common at the end of a line, and strict mode would refuse them.
    lines = [re.sub(r'" +$', '"', each) for each in islice(io.StringIO(text), start, None)]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header = list(map(_plain, names))
    named = [index for index, name in enumerate(names) if name.strip()]
    while True:
        line = start + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            is_one_line = start + reader.line_num == line
            if not (typed := is_one_line and _as_typed(lines[reader.line_num - 1], delimiter)):
                raise BadFile(
                    f'a quoted cell must end in a quote, and write its own quotes as "" ({error})', line
                ) from None
            cells = typed
        if _swallows_rows(cells, lines[line - start - 1 : reader.line_num], delimiter, header):
            raise BadFile(
                f"has a quote that only line {start + reader.line_num} closes, which joins the rows between; "
                'put quotes around each prompt, and write its own quotes as ""',
                line,
            )
        # Joined files repeat their header. A single name could as well be a prompt.
        if not "".join(cells).strip() or (len(header) > 1 and list(map(_plain, cells)) == header):
            continue
        # Columns before the first name are an index, as pandas saves one.
        if any(cell.strip() and index > named[0] and index not in named for index, cell in enumerate(cells)):
            raise BadFile(
                f"has {len(cells)} cells, and the header names {len(named)}; "
                f"put quotes around a prompt that holds {delimiter!r}",
                line,
            )
        yield line, list(zip(names, cells, strict=False))


def _json(text: str) -> Iterator[Row]:
    """Values one after another, as in JSON Lines, or in one list."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, strict=False)
    line, counted, position, end = 1, 0, 0, len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        position, end = text.index("[") + 1, text.rindex("]")
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise BadFile(f"must be JSON ({getattr(error, 'msg', 'too large or too deep')})", line) from None
        if not isinstance(value, str | tuple):
            raise BadFile(f'must be a string, or an object with a "prompt"; got {_short(value)}', line)
        yield line, [("prompt", value)] if isinstance(value, str) else list(value)


def _plain_text(text: str) -> Iterator[Row]:
    line, first = next(_lines(text), (0, ""))
    if _LIKE_JSON.match(text):
        raise BadFile("looks like JSON; name the file .json", line)
    if "prompt" in _words(first):
        raise BadFile(
            "looks like a header; name the file .csv or .tsv. If it is a prompt, move it below another", line
        )
    return ((line, [("prompt", content)]) for line, content in _lines(text))


def _rows(text: str, suffix: str, note: Callable[[str], None]) -> Iterable[Row]:
    text = _FENCE.sub("", text)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json(text)
    if suffix not in (".csv", ".tsv"):
        return _plain_text(text)
    header = _header(text, note)
    return _table(text, *header) if header else ()


def _text(field: str, value: Any, line: int) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or re.search(r"[\ud800-\udfff]", value):
        raise BadFile(f"{field} must be text; got {_short(value)}", line)
    if len(value) > LONGEST_PROMPT:
        raise BadFile(f"{field} must have at most {LONGEST_PROMPT} characters; got {len(value)}", line)
    return value.strip() or None


def _seed(value: Any, line: int) -> int | None:
    if value is None or not str(value).strip():
        return None
    # A column with gaps is saved as floats, which hold 15 digits for certain.
    match = re.fullmatch(r"\+?(?:([0-9]{1,20})|([0-9]{1,15})[.,]00?)", str(value).strip())
    if not match or (seed := int(match[1] or match[2])) >= SEEDS:
        raise BadFile(f"seed must be a whole number from 0 to {SEEDS - 1}; got {_short(value)}", line)
    return seed


def _prompt(row: Row, unread: dict[str, None]) -> Prompt:
    line, cells = row
    names = [_plain(name) for name, _ in cells]
    chosen = {}
    for field, choices in _NAMES.items():
        if name := next((each for each in choices if each in names), None):
            if names.count(name) > 1:
                raise BadFile(f"has {field} twice", line)
            chosen[field] = names.index(name)
    unread.update((name, None) for index, (name, _) in enumerate(cells) if index not in chosen.values())
    values = {field: cells[index][1] for field, index in chosen.items()}
    text = _text("prompt", values.get("prompt"), line)
    if text is None:
        raise BadFile(f"has no prompt; got {_short(dict(cells))}", line)
    negative = _text("negative_prompt", values.get("negative_prompt"), line)
    return Prompt(line, text, negative, _seed(values.get("seed"), line))


def read_prompts(path: Path, encoding: str | None = None) -> list[Prompt]:
    where = f"--prompts {str(path)!r}"

    def note(message: str) -> None:
        warn(f"{where} {message}")

    unread: dict[str, None] = {}
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise BadFile(f"must have at most {MOST_BYTES} bytes; got {size}")
        rows = _rows(_decode(path.read_bytes(), encoding), path.suffix.lower(), note)
        prompts = [_prompt(row, unread) for row in islice(rows, MOST_PROMPTS + 1)]
        if not 1 <= len(prompts) <= MOST_PROMPTS:
            raise BadFile(f"must hold 1 to {MOST_PROMPTS} prompts; got {'more' if prompts else 'none'}")
    except (BadFile, OSError) as error:
        raise UsageError(f"argument {where}: {getattr(error, 'strerror', error)}") from None
    if names := [_short(name) for name in unread if name.strip()]:
        note(f"has fields that are not read: {', '.join(names[:10])}. Those read are {', '.join(_NAMES)}")
    return prompts
