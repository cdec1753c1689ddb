"""The document of `stretto bench cpu` as text."""

from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from stretto.base.messages import printable
from stretto.bench import survey
from stretto.bench.cpu import summary, targets
from stretto.bench.table import at_least, markdown, share_of_peak
from stretto.bench.turns import duration

_LARGE = {
    "linear": "linear layers",
    "conv": "convolutions",
    "attention_128": f"attention at {targets.ATTENTION_HEAD_SIZE}",
}


def _speeds(document: Mapping[str, Any], mode: str) -> str:
    lines = []
    for model, ours in summary.in_mode(document["models"], mode).items():
        result = document["models"][model]
        own_error = summary.eager_error(result)
        lines.append(
            [
                model,
                duration(result["eager"][result["baseline"]]["seconds"]),
                duration(ours["seconds"]),
                f"{ours['against_eager']:.2f}x",
                *(share_of_peak(ours["large"].get(kind)) for kind in _LARGE),
                f"{ours['error']:.1e}",
                "-" if own_error is None else f"{own_error:.1e}",
            ]
        )
    overall = document["overall"][mode]
    shares = (share_of_peak(overall[kind]) if kind in overall else "" for kind in _LARGE)
    lines.append(
        [f"mean of {len(overall['models'])}", "", "", f"{overall['against_eager']:.2f}x", *shares, "", ""]
    )
    return markdown([mode, "eager", "Stretto", "speed-up", *_LARGE.values(), "error", "eager's error"], lines)


def _overheads(document: Mapping[str, Any]) -> str:
    lines = [
        [
            model,
            result["baseline"],
            f"{ours['compile_seconds']:.2f} s",
            at_least(ours["native_share_of_arithmetic"]),
            f"{ours['serial_share_of_time']:.2%}",
            f"{result['coarse_share_of_arithmetic']:.2%}",
        ]
        for model, result in document["models"].items()
        for ours in [result["modes"][targets.DEFAULT]]
    ]
    headers = ["fastest eager", "record and plan", "native arithmetic", "time outside kernels"]
    return markdown([targets.DEFAULT, *headers, f"arithmetic in under {targets.MANY_THREADS} tasks"], lines)


def _notes(document: Mapping[str, Any]) -> str:
    rounds = [each for result in document["models"].values() for each in result["peaks_gops"]]
    rates = {name: [each[name] for each in rounds if name in each] for name in sorted(set().union(*rounds))}
    ranges = ", ".join(f"{name} {min(each):.0f} to {max(each):.0f}" for name, each in rates.items())
    reasons = {
        f"Left to PyTorch in {model}: {printable(reason)}": None
        for model, result in document["models"].items()
        for reason in result["modes"][targets.DEFAULT]["left_to_pytorch"]
    }
    notes = [
        f"Peaks between the rounds, in G operations a second: {ranges}.",
        "Large operations give their share of the peak of the arithmetic that ran, by what it executed "
        "(and by the plain definition).",
        "Error is relative L2 against fp32 eager. Means of speed-ups are geometric, and of shares by time.",
    ]
    return "\n".join([*notes, *reasons])


def _products_verdict(ratios: Mapping[str, float]) -> str:
    if not ratios:
        return ""
    mean = f"{geometric_mean(ratios.values()):.2f}x on the geometric mean"
    if behind := [f"{model} {ratio:.2f}x" for model, ratio in ratios.items() if ratio <= 1]:
        return f"Our AMX products are not ahead of oneDNN's on every model: {mean}, with {', '.join(behind)}."
    return (
        f"Our AMX products are ahead of oneDNN's on every model: {mean}. "
        "kAmxTimedAhead in src/cpu/matmul/policy.cpp makes them the default."
    )


def _verdict(document: Mapping[str, Any]) -> str:
    short = [
        *(f"{model} failed: {why}" for model, why in document["failures"].items()),
        *document["shortfalls"],
    ]
    if not short:
        return "Every target is met by the models that ran."
    return "\n".join(["Falls short:", *(f"- {printable(each)}" for each in short)])


def render(document: Mapping[str, Any]) -> str:
    tables = [_speeds(document, mode) for mode in document["overall"]]
    if tables:
        tables += [_overheads(document), _notes(document), _products_verdict(document["against_onednn"])]
    return "\n\n".join(filter(None, [survey.heading(document), *tables, _verdict(document)]))
