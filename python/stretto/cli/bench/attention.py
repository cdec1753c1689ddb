"""The arguments of `stretto bench attention`."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

from stretto.base.errors import CommandError
from stretto.bench.attention.sections import SECTIONS, measure, render
from stretto.cli import arguments
from stretto.cli.bench import output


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


def run(options: Namespace) -> None:
    import_module("stretto.bench.table")  # a missing package shows before the wait
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(options.threads or threads)
    try:
        document = measure(options.sections, options.rounds, options.quick)
    finally:
        torch.set_num_threads(threads)
    output.show(document, render, options.json)
    if document["failures"]:
        raise CommandError(f"{', '.join(document['failures'])} failed")
