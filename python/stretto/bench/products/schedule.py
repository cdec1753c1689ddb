"""Finds the products, and measures them in a process for each kind and precision."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from stretto.bench import schedule, survey
from stretto.bench.cache import installed_version
from stretto.bench.job import Job
from stretto.bench.operations import LARGE_FLOPS
from stretto.bench.presets import Shape

VERSION = 1
_COLLECT = "stretto.bench.products.shapes:collect"
_COMPARE = "stretto.bench.products.measure:compare"


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    kinds: Sequence[str]
    precisions: Sequence[str]
    dtype: str
    threads: int | None
    isa: str
    rounds: int
    quick: bool


def _chosen(found: Sequence[dict[str, Any]], kind: str, quick: bool) -> list[dict[str, Any]]:
    """The large ones, by falling arithmetic in all. A quick run takes the first of any size."""
    of_kind = [each for each in found if each["shape"]["kind"] == kind]
    of_kind.sort(key=lambda each: -each["shape"]["flops"] * sum(each["models"].values()))
    return of_kind[:1] if quick else [each for each in of_kind if each["shape"]["flops"] >= LARGE_FLOPS]


def run(settings: Settings) -> dict[str, Any]:
    job = Job("", Shape(), settings.threads or 0, settings.isa, (), "", dtype=settings.dtype)
    machine = schedule.run_worker("machine", job)
    job = replace(job, threads=machine.pop("threads"))
    schedule.progress("Finding the models' products")
    models = {model: asdict(survey.shape_of(model, settings.quick)) for model in settings.models}
    found = schedule.run_worker(_COLLECT, job, models=models)
    products, failures = [], {}
    for precision in settings.precisions:
        for kind in settings.kinds:
            if not (chosen := _chosen(found, kind, settings.quick)):
                continue
            schedule.progress(f"Measuring {kind} at {precision}: {len(chosen)} of them")
            shapes = [each["shape"] for each in chosen]
            try:
                timed = schedule.run_worker(
                    _COMPARE, job, shapes=shapes, precision=precision, rounds=settings.rounds
                )
                products += [a | {"precision": precision} | b for a, b in zip(chosen, timed, strict=True)]
            except schedule.WorkerError as error:  # the others' minutes are not lost
                failures[f"{kind} at {precision}"] = str(error)
    return {
        "version": VERSION,
        "benchmark": "products",
        "quick": settings.quick,
        "dtype": job.dtype,
        "threads": job.threads,
        "isa": job.isa,
        "rounds": settings.rounds,
        "machine": machine,
        "packages": {package: installed_version(package) for package in ("stretto", "torch")},
        "products": products,
        "failures": failures,
    }
