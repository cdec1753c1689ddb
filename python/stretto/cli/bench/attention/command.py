"""The arguments of `stretto bench attention`, and its course through the sections."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from stretto.cli import arguments
from stretto.cli.bench import output
from stretto.cli.errors import CommandError, debugging, one_line, printable

VERSION = 1
# Each section's name, and its module in this package.
SECTIONS = {
    "flash": "flash",
    "decode": "decode",
    "sparse": "sparse",
    "wan-block": "block",
    "sage": "sage",
    "memory": "footprint",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Times the attention backends on real models' shapes, with seeded inputs."
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "--sections",
        type=arguments.list_of(tuple(SECTIONS)),
        default=tuple(SECTIONS),
        metavar="LIST",
        help=f"what to measure (default: all); of {', '.join(SECTIONS)}",
    )
    add("--threads", type=arguments.integer(1, 1024), metavar="N", help="for all rivals (default: PyTorch's)")
    add(
        "--rounds",
        type=arguments.integer(1, 100),
        default=3,
        metavar="N",
        help="how many times the rivals take turns (default: %(default)s)",
    )
    add("--quick", action="store_true", help="tiny shapes: shows that all runs, and nothing of its speed")
    output.add_argument(parser)


def _section(name: str) -> Any:
    return import_module(f"{__package__}.{SECTIONS[name]}")


def _measure(options: Namespace) -> dict[str, Any]:
    import torch

    from stretto.cli.bench.attention.timing import Run
    from stretto.cli.bench.machine import describe
    from stretto.cli.bench.schedule import progress

    machine = describe(torch.get_num_threads())
    threads = machine.pop("threads")
    settings = Run(options.quick, threads, options.rounds, machine["fma_peak_gflops"] * 1e9)
    sections, failures = {}, {}
    for name in options.sections:
        progress(f"Measuring {name}")
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                sections[name] = _section(name).measure(settings)
        except Exception as error:  # the others' minutes are not lost
            if debugging():
                raise
            failures[name] = one_line(error)
    return {
        "version": VERSION,
        "benchmark": "attention",
        "quick": options.quick,
        "threads": threads,
        "rounds": options.rounds,
        "machine": machine,
        "packages": {"torch": str(torch.__version__)},
        "sections": sections,
        "failures": failures,
    }


def render(document: Mapping[str, Any]) -> str:
    machine, threads = document["machine"], document["threads"]
    heading = (
        f"Attention; {threads} thread{'s' * (threads > 1)} of {machine['cpu']}; "
        f"fp32 FMA peak {machine['fma_peak_gflops']:.0f} GFLOP/s ({machine['isa']})"
    )
    if document["quick"]:
        heading += "; tiny shapes, whose times mean nothing"
    tables = [_section(name).render(result) for name, result in document["sections"].items()]
    failures = [f"{name} failed: {why}" for name, why in document["failures"].items()]
    return "\n\n".join([printable(heading), *tables, *failures])


def run(options: Namespace) -> None:
    import_module("stretto.cli.bench.table")  # a missing package shows before the wait
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(options.threads or threads)
    try:
        document = _measure(options)
    finally:
        torch.set_num_threads(threads)
    output.show(document, render, options.json)
    if document["failures"]:
        raise CommandError(f"{', '.join(document['failures'])} failed")
