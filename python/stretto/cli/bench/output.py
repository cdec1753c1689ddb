"""Where a benchmark's results go: a table, and with `--json` a file or standard output."""

import json
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stretto.base.errors import UsageError
from stretto.base.files import write_text
from stretto.cli import arguments

_STANDARD_OUTPUT = "-"


def _json_target(text: str) -> str | Path:
    return text if text == _STANDARD_OUTPUT else arguments.output_file()(text)


def add_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=_json_target,
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="write the results to FILE, or without FILE print them in place of the table",
    )


def check(target: str | Path | None, chart: Path | None = None) -> None:
    """Finds before the wait what would stop a benchmark of models, or lose its results."""
    if chart and find_spec("matplotlib") is None:
        raise UsageError("argument --chart: needs matplotlib; pip install 'stretto[bench]'")
    if chart and isinstance(target, Path) and chart.resolve() == target.resolve():
        raise UsageError(f"--json and --chart must be different files; got {str(chart)!r} for both")
    for package in ("diffusers", "accelerate", "tabulate"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)


def show(document: Mapping[str, Any], render: Callable[[Any], str], target: str | Path | None) -> None:
    """`target` is the value of `--json`."""
    as_json = json.dumps(document, indent=1, allow_nan=False)
    print(as_json if target == _STANDARD_OUTPUT else render(document), flush=True)
    if isinstance(target, Path):
        write_text(target, as_json + "\n")
