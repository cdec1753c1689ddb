"""The tables of the benchmark of dispatch and combine."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from stretto.base.messages import printable


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return import_module("tabulate").tabulate(rows, heads, disable_numparse=True, stralign="right")


def _against(seconds: Mapping[str, float], name: str) -> str:
    return f"{_time(seconds[name])} ({seconds[name] / seconds['stretto']:.1f}x)" if name in seconds else "-"


def render(document: Mapping[str, Any]) -> str:
    job, machine = document["job"], document["machine"]
    heading = (
        f"Dispatch and combine; {job['ranks']} ranks on {machine['cpu']} ({machine['isa']}); "
        f"H={job['hidden']}, E={job['experts']}, K={job['topk']}, bfloat16"
    )
    rows = []
    for result in document["results"]:
        seconds = result["seconds"]
        rows.append(
            [
                str(result["tokens"]),
                result["mode"],
                _time(seconds["stretto"]),
                *(_against(seconds, name) for name in ("gloo", "mpi", "gloo_bare", "mpi_bare")),
                f"{seconds['memcpy'] / seconds['stretto']:.0%}" if "memcpy" in seconds else "-",
                _time(seconds["stretto_fp8_zero_copy"]) if "stretto_fp8_zero_copy" in seconds else "-",
            ]
        )
    heads = [
        "tokens",
        "mode",
        "Stretto",
        "gloo",
        "MPI",
        "gloo, bare",
        "MPI, bare",
        "of memcpy",
        "FP8, zero copy",
    ]
    parts = [
        printable(heading),
        _table(heads, rows),
        "Bare: only the two all-to-alls of the rows, with no routing, packing or sum.",
    ]
    rows = [
        [
            f"{link['gigabits']:g} Gbit/s" if link["gigabits"] else "no limit",
            str(link["tokens"]),
            *(f"{link['bytes'] / link['seconds'][name] / 1e9:.2f} GB/s" for name in ("link", "stretto")),
            f"{link['seconds']['link'] / link['seconds']['stretto']:.0%}",
            _against(link["seconds"], "gloo"),
        ]
        for link in document["links"]
    ]
    if rows:
        parts.append(
            _table(["link", "tokens", "plain TCP, each way", "Stretto", "of the link", "gloo"], rows)
        )
    return "\n\n".join(parts + [f"Skipped: {why}" for why in document["skipped"]])
