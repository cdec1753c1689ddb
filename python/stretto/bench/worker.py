"""One process of the benchmark: `python -m stretto.bench.worker TASK JOB ANSWER_FILE ARGUMENTS`."""

import json
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from stretto.base.errors import UsageError
from stretto.base.files import write_text
from stretto.base.messages import describe_missing, one_line
from stretto.bench import memory
from stretto.bench.cache import Entry
from stretto.bench.engines import Call, Engine, engine_of
from stretto.bench.inputs import relative_error
from stretto.bench.job import Job
from stretto.bench.presets import Shape
from stretto.bench.rows import ROW_NAMED

# A round times calls until this many seconds have passed, or this many calls.
_ROUND_SECONDS = 5.0
_ROUND_CALLS = 20


def _reference(job: Job, part: str) -> Entry:
    return Entry(job, f"reference-{part}-{job.shape.label}")


def _write_reference(job: Job, part: str, folder: Path) -> dict[str, Any]:
    from stretto.bench import workload

    return workload.write_reference(job, part, folder)


def reference(job: Job) -> dict[str, Any]:
    """Caches the weights and fp32 eager's outputs; gives each part's arithmetic."""
    return {
        part: _reference(job, part).ensure(partial(_write_reference, job, part))["flops"]
        for part in job.parts
    }


def describe_machine(job: Job) -> dict[str, Any]:
    import torch

    from stretto.bench import machine

    threads = job.threads or torch.get_num_threads()
    if job.on_cpu:
        machine.require(job.isa)
        return machine.describe(threads)
    from stretto.bench import accelerator

    name = accelerator.model_name(accelerator.find(job.device))
    return {
        "cpu": machine.cpu_name(),
        "device": name,
        "isa": None,
        "threads": threads,
        "fma_peak_gflops": None,
    }


def export(job: Job) -> dict[str, Any]:
    return {part: engine_of(job).export(job, part) for part in job.parts}


def _time(call: Call, most_calls: int) -> tuple[list[float], Any]:
    """Each call's seconds, and the last one's output."""
    seconds: list[float] = []
    while sum(seconds) < _ROUND_SECONDS and len(seconds) < most_calls:
        started = time.perf_counter()
        output = call()
        seconds.append(time.perf_counter() - started)
    return seconds, output


def _round_on_cpu(engine: Engine, call: Call) -> tuple[dict[str, Any], Any]:
    from stretto.bench import peaks

    arithmetic = engine.arithmetic()
    before = peaks.measure(arithmetic, engine.job.threads)
    engine.before_timed_calls()
    has_peak = memory.reset_peak()
    seconds, output = _time(call, _ROUND_CALLS)
    return {
        "seconds": seconds,
        "peak_bytes": memory.peak_bytes() if has_peak else None,
        "arithmetic": arithmetic,
        "peaks_gops": peaks.between(before, peaks.measure(arithmetic, engine.job.threads)),
    }, output


def _round_on_accelerator(engine: Engine, call: Call) -> tuple[dict[str, Any], Any]:
    from stretto.bench import accelerator

    device = accelerator.find(engine.job.device)
    has_peak = accelerator.warm_up(device, call)
    engine.before_timed_calls()
    seconds, output = _time(call, accelerator.ROUND_CALLS)
    return {"seconds": seconds, "peak_bytes": accelerator.peak_bytes(device) if has_peak else None}, output


def _measure_part(engine: Engine) -> tuple[dict[str, Any], object]:
    expected = np.load(_reference(engine.job, engine.part).folder / "output.npy")
    started = time.perf_counter()
    call = engine.start()
    output = call()
    first = time.perf_counter() - started
    error = relative_error(engine.to_array(output), expected)
    cold = engine.cold_seconds(first)
    del output
    sample, output = (_round_on_cpu if engine.job.on_cpu else _round_on_accelerator)(engine, call)
    sample |= {
        "first_seconds": cold,
        "first_is_cached": cold != first,
        "error": max(error, relative_error(engine.to_array(output), expected)),
        "details": engine.details(len(sample["seconds"])),
    }
    return sample, call


def measure(job: Job) -> dict[str, Any]:
    samples, resident = {}, []
    for part in job.parts:
        samples[part], call = _measure_part(engine_of(job)(job, part))
        resident.append(call)  # The UNet stays in memory during the decode, as in a pipeline.
    return samples


_TASKS: dict[str, Callable[..., Any]] = {
    "reference": reference,
    "machine": describe_machine,
    "export": export,
    "measure": measure,
}


def find_task(task: str) -> Callable[..., Any]:
    """A task of another benchmark is named as "module:function"."""
    module, _, function = task.partition(":")
    return getattr(import_module(module), function) if function else _TASKS[task]


def main(task: str, job_json: str, answer_file: str, arguments_json: str = "{}") -> None:
    # An exception, unlike the signal's default action, removes half-written cache entries.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    fields = json.loads(job_json)
    fields |= {"parts": tuple(fields["parts"]), "shape": Shape(**fields["shape"])}
    answer: dict[str, Any]
    try:
        answer = {"value": find_task(task)(Job(**fields), **json.loads(arguments_json))}
    except ModuleNotFoundError as error:
        answer = {"failure": describe_missing(error.name) if error.name else one_line(error)}
    except UsageError as error:
        answer = {"refusal": str(error)}
    except Exception as error:
        traceback.print_exc()
        answer = {"failure": one_line(error)}
    write_text(Path(answer_file), json.dumps(answer))


if __name__ == "__main__":
    # diffusers and transformers import torchao if they can, and its memory would count against every row.
    if ROW_NAMED[json.loads(sys.argv[2])["row_name"]].engine != "torchao":
        sys.modules["torchao"] = None  # type: ignore[assignment]
    main(*sys.argv[1:])
