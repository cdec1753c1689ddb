"""Measures one model after another, each in a process of its own."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from stretto.bench import schedule, survey
from stretto.bench.cache import installed_version
from stretto.bench.cpu import summary, targets
from stretto.bench.job import Job
from stretto.bench.presets import PRESETS, Shape

_TASK = "stretto.bench.cpu.measure:compare"


def run(models: Sequence[str], threads: int | None, isa: str, rounds: int, quick: bool) -> dict[str, Any]:
    job = Job("", Shape(), threads or 0, isa, (), "", dtype="bfloat16")
    machine = schedule.run_worker("machine", job)
    job = replace(job, threads=machine.pop("threads"))
    kind = targets.kind_of(machine["features"])
    results, failures = {}, {}
    for index, model in enumerate(models):
        schedule.progress(f"Measuring {model}, {index + 1} of {len(models)}")
        preset, shape = PRESETS[model], survey.shape_of(model, quick)
        job = replace(job, model=model, shape=shape, parts=tuple(preset.parts)[:1])
        try:
            measured = schedule.run_worker(_TASK, job, kind=kind, rounds=rounds)
            results[model] = {**asdict(shape), "full_depth": preset.full_depth, **measured}
        except schedule.WorkerError as error:  # the others' minutes are not lost
            failures[model] = str(error)
    return {
        "version": summary.VERSION,
        "benchmark": "cpu",
        "quick": quick,
        "dtype": job.dtype,
        "threads": job.threads,
        "isa": isa,
        "rounds": rounds,
        "machine": machine,
        "kind": kind,
        "packages": {package: installed_version(package) for package in ("stretto", "torch", "diffusers")},
        "models": results,
        "failures": failures,
        **summary.judge(results, machine["features"]),
    }
