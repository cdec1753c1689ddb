"""Argument types. Each refusal says what was needed and what came; argparse adds the argument's name."""

import codecs
import difflib
import os
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, HelpFormatter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from stretto.base.files import check_writable
from stretto.base.messages import printable
from stretto.base.version import version
from stretto.cli.errors import BAD_USAGE
from stretto.generation.request import LARGEST_SIDE, SMALLEST_SIDE

_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_WEIGHTS = (".safetensors", ".sft", ".gguf")


class Fields(Action):
    """An option with several values, of which the last may be left out. It may be repeated.

    Gives a list of tuples, with None for a value that was left out.
    """

    def __init__(self, fields: dict[str, Callable[[str], Any]], **settings: Any) -> None:
        *needed, optional = fields
        super().__init__(nargs="+", metavar=f"{' '.join(needed)} [{optional}]", **settings)
        self._fields = fields

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        if not 0 <= len(self._fields) - len(values) <= 1:
            raise ArgumentError(self, f"must be {self.metavar}; got {' '.join(map(repr, values))}")
        parsed: list[Any] = []
        for (name, parse), text in zip(self._fields.items(), values, strict=False):
            try:
                parsed.append(parse(text))
            except ArgumentTypeError as error:
                raise ArgumentError(self, f"{name} {error}") from None
        value, earlier = (*parsed, None)[: len(self._fields)], getattr(options, self.dest)
        setattr(options, self.dest, [*earlier, value])


class Version(Action):
    """argparse's own would have every command look the version up."""

    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {version()}")
        parser.exit()


class _Formatter(HelpFormatter):
    def _format_args(self, action: Action, default_metavar: str) -> str:
        return (
            str(action.metavar)
            if isinstance(action, Fields)
            else super()._format_args(action, default_metavar)
        )


class Parser(ArgumentParser):
    """Reports an error on one line, and takes no abbreviations, which a new flag could make ambiguous."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown arguments itself: argparse would leave a command's to the top level."""
        options, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}; {self._advise(unknown[0])}")
        return options, unknown

    def _advise(self, unknown: str) -> str:
        flags = self._option_string_actions
        if not unknown.startswith("-") and "--prompt" in flags:
            return 'a prompt goes in quotes, as in --prompt "a red fox"'
        close = difflib.get_close_matches(unknown.partition("=")[0], flags, n=1, cutoff=0.7)
        return f"did you mean {close[0]}?" if close else f"see {self.prog} --help"

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: error: {printable(message)}\n")


def _refuse(needed: str, text: str) -> NoReturn:
    raise ArgumentTypeError(f"must be {needed}; got {text!r}")


def integer(least: int, most: int, multiple_of: int = 1) -> Callable[[str], int]:
    kind = "a whole number" if multiple_of == 1 else f"a multiple of {multiple_of}"

    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,20}", text) and least <= int(text) <= most and int(text) % multiple_of == 0:
            return int(text)
        _refuse(f"{kind} from {least} to {most}", text)

    return parse


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= float(text) <= most:
                return float(text)
        except ValueError:
            pass
        _refuse(f"a number from {least:g} to {most:g}", text)

    return parse


def image_size(text: str, multiple_of: int = 8, largest: int = LARGEST_SIDE) -> tuple[int, int]:
    """A size such as 512 or 512x768, as (width, height)."""
    side = integer(SMALLEST_SIDE, largest, multiple_of)
    width, separator, height = text.lower().partition("x")
    try:
        return side(width), side(height if separator else width)
    except ArgumentTypeError:
        _refuse(
            f"SIDE or WIDTHxHEIGHT, each a multiple of {multiple_of} from {SMALLEST_SIDE} to {largest}", text
        )


def list_of(choices: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    """A comma-separated subset of `choices`, returned in their order."""

    def parse(text: str) -> tuple[str, ...]:
        chosen = {item.strip() for item in text.split(",")}
        if not chosen <= set(choices):
            _refuse(f"a comma-separated list from {', '.join(choices)}", text)
        return tuple(choice for choice in choices if choice in chosen)

    return parse


def unicode_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        _refuse("valid UTF-8", text)
    return text


def _require_writable(folder: Path, needed: str, text: str) -> None:
    try:
        check_writable(folder)
    except OSError as error:
        _refuse(f"{needed} ({error.strerror})", text)


def output_file(*suffixes: str) -> Callable[[str], Path]:
    """A file that can be written, whose name ends in one of `suffixes` if there are any."""

    def parse(text: str) -> Path:
        path = Path(os.path.expanduser(text))
        if suffixes and path.suffix.lower() not in suffixes:
            _refuse(f"a name that ends in {' or '.join(suffixes)}", text)
        try:
            with suppress(FileNotFoundError):
                path.stat()  # exists() hides a name that is too long
            if path.is_dir() or text.endswith(os.sep):
                _refuse("a file, not a folder", text)
            if path.exists() and not os.access(path, os.W_OK):
                _refuse("a file that can be written", text)
            if path.is_file() or not path.exists():
                _require_writable(path.resolve().parent, "a file in a folder that can be written", text)
        except (OSError, RuntimeError) as error:
            _refuse(f"a file that can be written ({getattr(error, 'strerror', error)})", text)
        return path

    return parse


def output_folder(text: str) -> Path:
    """A folder that can be written, or made."""
    if not text:
        _refuse("a folder", text)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    _require_writable(existing, "a folder that can be written", text)
    return path


def model_source(text: str) -> str:
    """A diffusers folder, a single file or a hub id."""
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        if not os.path.isfile(os.path.join(path, "model_index.json")):
            _refuse("a diffusers folder, which holds model_index.json", text)
        return path
    if text.lower().endswith(_WEIGHTS):
        if not os.path.isfile(path):
            _refuse("a file that exists", text)
        return path
    if os.path.exists(path) or not re.fullmatch(_HUB_ID, text):
        _refuse(
            "an existing diffusers folder, a .safetensors or .gguf file, or a hub id such as owner/name", text
        )
    return text


def part_source(text: str) -> str:
    """One part of a model: a file, or a hub id and a file in it."""
    path = os.path.expanduser(text)
    if text and os.path.exists(path):
        return path
    if os.path.exists(path.partition("/")[0]) or not (
        re.match(f"{_HUB_ID}/", text) and text.endswith(_WEIGHTS)
    ):
        _refuse("an existing .safetensors or .gguf file, or owner/name/FILE on the hub", text)
    return text


def input_file(text: str) -> Path:
    path = os.path.expanduser(text)
    if not os.path.isfile(path):
        _refuse("a file that exists", text)
    return Path(path)


def lora_source(text: str) -> str:
    """A .safetensors file, a hub id, or a hub id and a file in it."""
    path = os.path.expanduser(text)
    if os.path.isfile(path) and path.endswith(".safetensors"):
        return path
    # Without the test of its folder, a mistyped path would be looked for on the hub.
    is_remote = not os.path.exists(path.partition("/")[0]) and re.fullmatch(
        rf"{_HUB_ID}(/.+\.safetensors)?", text
    )
    if not is_remote or (text.count("/") == 1 and text.endswith(".safetensors")):
        _refuse("an existing .safetensors file, a hub id, or owner/name/file.safetensors", text)
    return text


def component_source(text: str) -> str:
    """One model's diffusers folder or hub id."""
    path = os.path.expanduser(text)
    if os.path.isfile(os.path.join(path, "config.json")) and text:
        return path
    if os.path.exists(path) or not re.fullmatch(_HUB_ID, text):
        _refuse("a folder that holds config.json, or a hub id such as owner/name", text)
    return text


def text_encoding(text: str) -> str:
    try:
        "".encode(text)
        return codecs.lookup(text).name
    except (LookupError, ValueError):
        _refuse("an encoding such as utf-8, cp1251 or gbk", text)


def ray_address(text: str) -> str:
    match = re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[3] or 1) < 2**16:
        _refuse("HOST:PORT, ray://HOST:PORT or auto", text)
    return text


def device_name(text: str) -> str:
    if not re.fullmatch(r"[a-z]+(:[0-9]{1,3})?", text):
        _refuse("a device such as cpu, cuda or cuda:1", text)
    return text
