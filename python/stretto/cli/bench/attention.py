"""The arguments of `stretto bench attention`."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

from stretto.base.errors import CommandError
from stretto.bench.attention.sections import SECTIONS, measure, render
from stretto.cli import arguments
from stretto.cli.bench import output
from stretto.cli.bench.options import add_quick, add_turns


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Times the attention backends on real models' shapes, with seeded inputs."
    parser.set_defaults(run=run)
    parser.add_argument(
        "--sections",
        type=arguments.list_of(tuple(SECTIONS)),
        default=tuple(SECTIONS),
        metavar="LIST",
        help=f"what to measure (default: all); of {', '.join(SECTIONS)}",
    )
    add_turns(parser, rounds=3)
    add_quick(parser)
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
