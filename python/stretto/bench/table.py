"""The result document as text: Markdown tables, aligned for a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from stretto.base.messages import printable
from stretto.bench.presets import PART_ROLES
from stretto.bench.rows import BASELINE, DTYPE_ERROR_BOUNDS, ERROR_BOUNDS
from stretto.bench.summary import dtype_of, on_cpu, title


def markdown(headers: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell).replace("|", "\\|") for cell in line] for line in lines]
    alignment = ("left", *["right"] * (len(headers) - 1))
    return tabulate(cells, headers, tablefmt="pipe", disable_numparse=True, colalign=alignment)


def _each(parts: Sequence[Mapping[str, Any]], field: str, form: str) -> str:
    return "-" if parts[0][field] is None else " / ".join(form.format(part[field]) for part in parts)


def _of_peak(part: Mapping[str, Any]) -> str:
    """A document without `share_of_own_peak` has only the share of the float32 peak."""
    return f"{part.get('share_of_own_peak', part['share_of_peak']):.0%} {part.get('arithmetic', 'float32')}"


def _line(row: Mapping[str, Any], is_cpu: bool) -> list[str]:
    parts = list(row["parts"].values())
    peaks = [part["peak_bytes"] for part in parts]
    cached = "*" if any(part["first_is_cached"] for part in parts) else ""
    return [
        row["name"],
        f"{cached}{sum(part['first_seconds'] for part in parts):.1f} s",
        *(f"{part['seconds']:#.3g} s" if is_cpu else f"{part['seconds'] * 1e3:.2f} ms" for part in parts),
        "-" if None in peaks else f"{max(peaks) / 1e9:.2f} GB",
        _each(parts, "error", "{:.1e}"),
        *([" / ".join(map(_of_peak, parts))] if is_cpu else []),
        _each(parts, "against_eager", "{:.2f}x"),
        _each(parts, "against_best_peer", "{:.2f}x"),
    ]


def _comparison(document: Mapping[str, Any]) -> str:
    times = [PART_ROLES[part] for part in document["flops"]]
    is_cpu = on_cpu(document)
    peak = ["of peak"] if is_cpu else []
    headers = ["", "first result", *times, "peak memory", "error", *peak, "vs eager", "vs best peer"]
    failed = ["failed", *["-"] * (len(headers) - 2)]
    return markdown(
        headers,
        [[row["name"], *failed] if row["failure"] else _line(row, is_cpu) for row in document["rows"]],
    )


def share_of_peak(large: Mapping[str, Any] | None) -> str:
    """Of some large operations, by the arithmetic executed, and by its plain definition if that is more."""
    if not large:
        return "-"
    executed, plain = (f"{large[field]:.0%}" for field in ("executed_share_of_peak", "share_of_peak"))
    return f"{executed}{f' ({plain})' * (plain != executed)} {large.get('arithmetic', 'float32')}"


def at_least(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 1000) / 1000:.1%}"


def _inside_stretto(document: Mapping[str, Any]) -> str:
    lines = [
        [
            f"{row['name']} {PART_ROLES[name]}",
            f"{part['details']['compile_seconds']:.2f} s",
            at_least(part["native_share_of_arithmetic"]),
            at_least(part["native_share_of_time"]),
            *(share_of_peak(part["details"]["large"].get(kind)) for kind in ("linear", "conv", "attention")),
            part["best_peer"] or "-",
        ]
        for row in document["rows"]
        if row["engine"] == "stretto"
        for name, part in row["parts"].items()
    ]
    if not lines:
        return ""
    headers = [
        "",
        "record and plan",
        "native arithmetic",
        "native time",
        "linear layers",
        "convolutions",
        "attention",
        "best peer",
    ]
    legend = (
        "Native time is the share of a whole call, Python included, that Stretto's kernels took.\n"
        "Large operations give their share of the peak of the arithmetic that ran, by what it executed "
        "(and by the plain definition)."
    )
    return f"{markdown(headers, lines)}\n\n{legend}"


def _inside_stretto_on_accelerator(document: Mapping[str, Any]) -> str:
    parts = {
        f"{row['name']} {PART_ROLES[name]}": part
        for row in document["rows"]
        if row["engine"] == "stretto"
        for name, part in row["parts"].items()
    }
    if not parts:
        return ""
    lines = [
        [
            label,
            f"{part['details']['compile_seconds']:.2f} s",
            at_least(part["native_share_of_arithmetic"]),
            f"{part['details']['graph_replays']:.3g}",
            part["best_peer"] or "-",
        ]
        for label, part in parts.items()
    ]
    text = markdown(["", "record and plan", "native arithmetic", "graph replays a call", "best peer"], lines)
    reasons = dict.fromkeys(each for part in parts.values() for each in part["details"]["left_to_pytorch"])
    left = "\n".join(f"Left to PyTorch: {printable(reason)}" for reason in reasons)
    return f"{text}\n\n{left}".rstrip()


def _error_bound(document: Mapping[str, Any], row: Mapping[str, Any], part: str) -> float:
    """No class is stricter than a half model's own precision. On a CPU that is eager's error."""
    eager = [
        each["parts"][part]["error"]
        for each in document["rows"]
        if each["name"] in (BASELINE, "eager-channels-last") and not each["failure"]
    ]
    own = DTYPE_ERROR_BOUNDS[dtype_of(document)]
    return max(ERROR_BOUNDS[row["precision"]], max(eager) if own and eager and on_cpu(document) else own)


def _notes(document: Mapping[str, Any]) -> str:
    roles = [PART_ROLES[part] for part in document["flops"]]
    notes = [f"Pairs are {' / '.join(roles)}."] if len(roles) > 1 else []
    notes.append(
        "Error is relative L2 against fp32 eager. The best peer is the fastest of no greater error class."
    )
    if any(part["first_is_cached"] for row in document["rows"] for part in row["parts"].values()):
        notes.append("* Includes export or compilation time measured earlier, when the cache was filled.")
    for row in document["rows"]:
        if any((part["details"] or {}).get("skipped_graphs") for part in row["parts"].values()):
            notes.append(f"{row['name']} ran without some or all of its CUDA graphs.")
        if row["failure"]:
            notes.append(f"{row['name']} failed, and does not count as beaten: {printable(row['failure'])}")
        for name, part in row["parts"].items():
            if PART_ROLES[name] == "step" and part["error"] > (bound := _error_bound(document, row, name)):
                notes.append(f"{row['name']} errs more than the bound of its class, {bound:.1e}.")
    return "\n".join(notes)


def render(document: Mapping[str, Any]) -> str:
    machine, heading = document["machine"], title(document)
    if on_cpu(document):
        heading += f"; fp32 FMA peak {machine['fma_peak_gflops']:.0f} GFLOP/s ({machine['isa']})"
    inside = _inside_stretto if on_cpu(document) else _inside_stretto_on_accelerator
    blocks = [printable(heading), _comparison(document), _notes(document), inside(document)]
    return "\n\n".join(filter(None, blocks))
