"""The arguments of `stretto bench cpu`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from stretto.base.errors import CommandError, UsageError
from stretto.bench import survey
from stretto.bench.cpu import page, schedule
from stretto.cli import arguments
from stretto.cli.bench import output
from stretto.cli.bench.options import add_survey


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Times today's models as bf16 against eager, and says what falls short on this CPU."
    parser.set_defaults(run=run)
    add_survey(parser, survey.MAIN_MODELS)
    add = parser.add_argument
    add("--update", metavar="FILE.md", help="write this CPU's rows into the table of that page")
    add("--chart", type=arguments.output_file(".svg"), metavar="FILE.svg", help="draw the speed-ups")


def _page(options: Namespace) -> Path | None:
    """The page of `--update`, if this run can fill its rows."""
    if options.update is None:
        return None
    try:
        path = arguments.output_file(".md")(str(arguments.input_file(options.update)))
    except ArgumentTypeError as error:
        raise UsageError(f"argument --update: {error}") from None
    page.split(path)
    if isinstance(options.json, Path) and options.json.resolve() == path.resolve():
        raise UsageError(f"--json and --update must be different files; got {options.update!r} for both")
    if options.quick or not set(options.models) >= set(survey.MAIN_MODELS):
        raise UsageError(f"argument --update: needs {', '.join(survey.MAIN_MODELS)}, and no --quick")
    return path


def run(options: Namespace) -> None:
    output.check(options.json, options.chart)
    target = _page(options)
    from stretto.bench.cpu import table

    document = schedule.run(options.models, options.threads, options.isa, options.rounds, options.quick)
    output.show(document, table.render, options.json)
    if document["failures"]:
        unwritten = "; no page or chart was written" if target or options.chart else ""
        raise CommandError(f"{', '.join(document['failures'])} failed{unwritten}")
    if target:
        page.update(target, document)
    if options.chart:
        from stretto.bench.cpu import chart

        chart.write(document, options.chart)
