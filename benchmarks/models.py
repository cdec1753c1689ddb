"""Presets of `stretto bench` in float32 against eager, as a Markdown table.

python benchmarks/models.py [MODEL ...]

Eager and Stretto take turns. Each makes one call that is not timed, and then one for each round.
`stretto bench cpu` does this for models that are loaded as bf16.
"""

import argparse
import statistics
from functools import partial

import torch

import stretto
from stretto.bench import turns, workload
from stretto.bench.inputs import relative_error
from stretto.bench.presets import PRESETS


def kernel_seconds(report: stretto.Report) -> float:
    return sum(operation.seconds for operation in report.operations if operation.native)


def measure(model: str, part: str, rounds: int) -> str:
    shape = PRESETS[model].shape
    plain, inputs = workload.build(model, part, shape), workload.tensors(model, part, shape)
    compiled = workload.twin(plain)
    stretto.compile(compiled.model)
    error = relative_error(compiled(*inputs).numpy(), plain(*inputs).numpy())
    first = stretto.explain(compiled.model)
    calls = {"eager": partial(plain, *inputs), "stretto": partial(compiled, *inputs)}
    eager, ours = turns.by_rival([turns.one_round(calls, index) for index in range(rounds)]).values()
    report = stretto.explain(compiled.model)
    share = (kernel_seconds(report) - kernel_seconds(first)) / sum(ours)
    return (
        f"| `{model}` | {report.native_fraction:.0%} | {share:.1%} | {statistics.median(eager):.3g} s "
        f"| {statistics.median(ours):.3g} s | {turns.ratio(eager, ours):.1f}x | {error:.0e} "
        f"| {first.compile_seconds:.2f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all whose own type is float32")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    if args.rounds < 1 or not PRESETS.keys() >= set(args.models):
        parser.error(f"needs --rounds of 1 or more and models among {list(PRESETS)}; got {vars(args)}")

    print(
        "| preset | native arithmetic | native time | eager | Stretto | speed-up | error | record and plan |"
    )
    print("|---|" + "--:|" * 7)
    with torch.no_grad():
        for model in args.models or [name for name, preset in PRESETS.items() if preset.dtype == "float32"]:
            print(measure(model, next(iter(PRESETS[model].parts)), args.rounds), flush=True)


if __name__ == "__main__":
    main()
