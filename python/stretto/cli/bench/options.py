"""The options that several benchmarks share."""

from argparse import ArgumentParser

from stretto.bench.isa import LIMITS, NATIVE
from stretto.bench.presets import PRESETS
from stretto.bench.survey import ALL_MODELS
from stretto.cli import arguments
from stretto.cli.bench import output


def add_isa(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--isa", choices=(NATIVE, *LIMITS), default=NATIVE, help="limit the instructions of every rival"
    )


def add_turns(parser: ArgumentParser, rounds: int) -> None:
    add = parser.add_argument
    add("--threads", type=arguments.integer(1, 1024), metavar="N", help="for all rivals (default: PyTorch's)")
    add(
        "--rounds",
        type=arguments.integer(1, 100),
        default=rounds,
        metavar="N",
        help="how many times the rivals take turns (default: %(default)s)",
    )


def add_quick(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--quick", action="store_true", help="tiny shapes: shows that all runs, and nothing of its speed"
    )


def _models(text: str) -> tuple[str, ...]:
    return (
        ALL_MODELS
        if text == "all"
        else arguments.list_of(tuple(dict.fromkeys((*ALL_MODELS, *PRESETS))))(text)
    )


def add_survey(parser: ArgumentParser, models: tuple[str, ...]) -> None:
    parser.add_argument(
        "--models",
        type=_models,
        default=models,
        metavar="LIST",
        help=f"presets of stretto bench, or all of today's (default: {', '.join(models)})",
    )
    add_turns(parser, rounds=5)
    add_isa(parser)
    add_quick(parser)
    output.add_argument(parser)
