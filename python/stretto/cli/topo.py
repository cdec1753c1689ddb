"""The options of `stretto topo`, and where its result goes."""

import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stretto.base.errors import UsageError
from stretto.base.files import is_same_file, write_text
from stretto.cli import arguments

if TYPE_CHECKING:
    from stretto.topology import Topology

FORMATS = ("tree", "svg", "xml")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "topo",
        help="show how cores, accelerators and network cards are connected",
        description="Shows how a machine's cores, accelerators and network cards are connected.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=arguments.input_file,
        metavar="FILE",
        help="NCCL's XML (default: this machine)",
    )
    add("--format", choices=FORMATS, help="default: by the output's suffix, or tree")
    add("-o", "--output", type=arguments.output_file(), metavar="FILE", help="default: standard output")


def _read(file: Path | None) -> "Topology":
    from stretto import _core
    from stretto.topology import Topology

    if file is None:
        return Topology.detect()
    try:
        with file.open("rb") as stream:
            return Topology.from_xml(stream.read(_core.XmlBuilder.most_bytes + 1))
    except (ValueError, OSError) as error:
        raise UsageError(f"{str(file)!r}: {getattr(error, 'strerror', error)}") from None


def _format(options: Namespace) -> str:
    suffix = options.output.suffix.lower() if options.output else ""
    if options.format or suffix in ("", ".txt", ".svg", ".xml"):
        return options.format or (suffix[1:] if suffix[1:] in FORMATS else "tree")
    raise UsageError(
        f"argument --output: must end in .txt, .svg or .xml without --format; got {str(options.output)!r}"
    )


def run(options: Namespace) -> None:
    from stretto.topology import svg, tree
    from stretto.topology.outline import outline, path_table

    kind, topology = _format(options), _read(options.file)
    if options.file and options.output and is_same_file(options.output, options.file):
        raise UsageError(f"argument --output: must differ from the input; got {str(options.output)!r}")
    encoding = "utf-8" if options.output else sys.stdout.encoding or "ascii"
    if kind == "xml":
        # As references, characters read the same in any encoding and cannot steer a terminal.
        text = re.sub(r"[^\n -~]", lambda match: f"&#{ord(match[0])};", topology.to_xml())
    elif kind == "svg":
        text = svg.draw(outline(topology), path_table(topology))
    else:
        marks = tree.LINES if encoding.lower().startswith("utf") else tree.ASCII
        text = tree.draw(outline(topology), path_table(topology), marks)
    if options.output:
        write_text(options.output, text)
    else:
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
