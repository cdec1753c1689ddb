"""The arguments of `stretto bench products`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from stretto.base.errors import CommandError
from stretto.base.precisions import DTYPES, PRECISIONS
from stretto.bench import operations, survey
from stretto.bench.products import schedule
from stretto.cli import arguments
from stretto.cli.bench import output
from stretto.cli.bench.options import add_survey


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Times each distinct large product of real models, in Stretto and in oneDNN."
    parser.set_defaults(run=run)
    add_survey(parser, survey.ALL_MODELS)
    for flag, name, choices, default in (
        ("--kinds", "kinds", tuple(operations.KINDS), tuple(operations.KINDS)),
        ("--precision", "precisions", PRECISIONS, ("exact", "int8")),
    ):
        parser.add_argument(
            flag,
            dest=name,
            type=arguments.list_of(choices),
            default=default,
            metavar="LIST",
            help=f"of {', '.join(choices)} (default: {','.join(default)})",
        )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="bfloat16",
        help="of weights and inputs (default: %(default)s)",
    )


def run(options: Namespace) -> None:
    output.check(options.json)
    from stretto.bench.products import table

    settings = schedule.Settings(*(getattr(options, each.name) for each in fields(schedule.Settings)))
    document = schedule.run(settings)
    output.show(document, table.render, options.json)
    if document["failures"]:
        raise CommandError(f"{', '.join(document['failures'])} failed")
