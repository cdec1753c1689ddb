"""Turns samples into the result document, whose fields `docs/benchmarks.md` defines."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import mean, median
from typing import Any

from stretto.bench import operations, peaks
from stretto.bench.cache import installed_version
from stretto.bench.job import Job
from stretto.bench.presets import PRESETS
from stretto.bench.rows import BASELINE, PACKAGES, PRECISIONS
from stretto.bench.schedule import Samples

VERSION = 1


def _against_own_peak(rounds: Sequence[Mapping[str, Any]], flops: float) -> dict[str, Any]:
    """Each round is set against the peaks that were measured around it."""
    last = rounds[-1]
    if "peaks_gops" not in last:
        return dict.fromkeys(("arithmetic", "peaks_gops", "share_of_own_peak"))
    return {
        "arithmetic": peaks.foremost(last["arithmetic"], last["peaks_gops"]),
        "peaks_gops": [each["peaks_gops"] for each in rounds],
        "share_of_own_peak": median(
            flops * peaks.least_seconds(each["arithmetic"], each["peaks_gops"]) / median(each["seconds"])
            for each in rounds
        ),
    }


def _part(samples: Samples, part: str, flops: float, peak: float | None) -> dict[str, Any]:
    """`peak` is None on an accelerator, where the steps' times are not those of the timed calls either."""
    rounds = [measured[part] for measured in samples.rounds]
    exports = samples.exports.get(part, [])
    calls = [seconds for measured in rounds for seconds in measured["seconds"]]
    memory = [measured["peak_bytes"] for measured in rounds]
    details = rounds[-1]["details"]
    native = {"native_share_of_arithmetic": None, "native_share_of_time": None}
    if details and "operations" in details:
        native["native_share_of_arithmetic"] = details["native_fraction"]
        if peak is not None:
            in_kernels = sum(op["seconds"] for op in details["operations"] if op["native"])
            native["native_share_of_time"] = in_kernels / mean(rounds[-1]["seconds"])
            large = operations.large_against_peak(details["operations"], rounds[-1]["peaks_gops"])
            details = details | {"large": large}
    return {
        "seconds": median(calls),
        "calls": calls,
        "first_seconds": sum(export["seconds"] for export in exports)
        + median(measured["first_seconds"] for measured in rounds),
        "first_is_cached": any(export["is_cached"] for export in exports) or rounds[0]["first_is_cached"],
        "peak_bytes": None if None in memory else max(memory),
        "error": max(measured["error"] for measured in rounds),
        "share_of_peak": None if peak is None else flops / median(calls) / peak,
        **_against_own_peak(rounds, flops),
        **native,
        "details": details,
    }


def _add_ratios(rows: Sequence[dict[str, Any]], part: str) -> None:
    timed = {row["name"]: row for row in rows if row["failure"] is None}
    seconds = {name: row["parts"][part]["seconds"] for name, row in timed.items()}
    for name, row in timed.items():
        rivals = [
            other["name"]
            for other in timed.values()
            if row["engine"] == "stretto" != other["engine"]
            and PRECISIONS.index(other["precision"]) <= PRECISIONS.index(row["precision"])
        ]
        best = min(rivals, key=seconds.__getitem__, default=None)
        row["parts"][part] |= {
            "against_eager": seconds[BASELINE] / seconds[name] if BASELINE in seconds else None,
            "best_peer": best,
            "against_best_peer": seconds[best] / seconds[name] if best else None,
        }


def summarise(
    job: Job, machine: Mapping[str, Any], flops: Mapping[str, float], results: Sequence[Samples]
) -> dict[str, Any]:
    peak = machine["fma_peak_gflops"] * 1e9 if job.on_cpu else None
    rows = [
        {
            "name": samples.row.name,
            "engine": samples.row.engine,
            "precision": samples.row.precision,
            "packages": {package: installed_version(package) for package in PACKAGES[samples.row.engine]},
            "failure": samples.failure,
            "parts": {} if samples.failure else {p: _part(samples, p, flops[p], peak) for p in job.parts},
        }
        for samples in results
    ]
    for part in job.parts:
        _add_ratios(rows, part)
    return {
        "version": VERSION,
        "model": job.model,
        "size": job.shape.width if job.shape.width == job.shape.height else None,
        **asdict(job.shape),
        "full_depth": PRESETS[job.model].full_depth,
        "device": job.device,
        "dtype": job.dtype,
        "threads": job.threads,
        "isa": job.isa,
        "rounds": max(len(samples.rounds) for samples in results),
        "machine": dict(machine),
        "flops": dict(flops),
        "rows": rows,
    }


def _shape(document: Mapping[str, Any]) -> str:
    size = f" at {document['width']}x{document['height']}" if document["width"] else ""
    frames = {None: "", 1: ", 1 frame"}.get(document["frames"], f", {document['frames']} frames")
    depth = f", depth {document['depth']} of {document['full_depth']}" if document["depth"] else ""
    return f"{size}{frames}, batch {document['batch']}{depth}"


def on_cpu(document: Mapping[str, Any]) -> bool:
    return document.get("device", "cpu") == "cpu"


def dtype_of(document: Mapping[str, Any]) -> str:
    return str(document.get("dtype", "float32"))


def title(document: Mapping[str, Any]) -> str:
    model = f"{document['model']}{_shape(document)}, seeded weights"
    if not on_cpu(document):
        return f"{model}; {document['dtype']} on {document['machine']['device']} ({document['device']})"
    if dtype_of(document) != "float32":
        model += f" loaded as {document['dtype']}"
    limit = "" if document["isa"] == "native" else f", limited to {document['isa']}"
    threads = "1 thread" if document["threads"] == 1 else f"{document['threads']} threads"
    return f"{model}; {threads} of {document['machine']['cpu']}{limit}"
