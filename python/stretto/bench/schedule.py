"""Runs the rows: one process at a time, in an order that reverses each round so that drift favours none."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from stretto.base.errors import CommandError, UsageError
from stretto.base.messages import debugging
from stretto.bench.job import Job
from stretto.bench.rows import Row

_EXPORTING_ENGINES = ("openvino", "onnxruntime")
_GRACE_SECONDS = 5
_STANDARD_ERROR = 2


class WorkerError(CommandError):
    pass


@dataclass
class Samples:
    """All that was measured of one row. `exports` and each round map a part to its figures."""

    row: Row
    exports: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    rounds: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    failure: str | None = None


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _wait(process: "subprocess.Popen[bytes]") -> int:
    try:
        return process.wait()
    except BaseException:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        raise


def run_worker(task: str, job: Job, **arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+b") as log:
        answer_file = Path(scratch, "answer.json")
        command = [
            sys.executable,
            "-m",
            "stretto.bench.worker",
            task,
            json.dumps(asdict(job)),
            str(answer_file),
            json.dumps(arguments),
        ]
        output = _STANDARD_ERROR if debugging() else log.fileno()
        status = _wait(subprocess.Popen(command, env=job.environment(), stdout=output, stderr=output))
        if not answer_file.exists():
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            raise WorkerError(
                f"its process ended with {cause}: {'out of memory?' if status == -9 else last_line}"
            )
        answer = json.loads(answer_file.read_text())
    if "refusal" in answer:
        raise UsageError(answer["refusal"])
    if "failure" in answer:
        raise WorkerError(answer["failure"])
    return answer["value"]


def _run_round(job: Job, samples: Samples) -> str:
    job = replace(job, row_name=samples.row.name)
    try:
        if samples.row.engine in _EXPORTING_ENGINES and not samples.exports:
            samples.exports = run_worker("export", job)
        samples.rounds.append(run_worker("measure", job))
    except CommandError as error:
        samples.failure = str(error)
        return f"failed: {error}"
    return ", ".join(
        f"{part} {median(sample['seconds']):.3g} s" for part, sample in samples.rounds[-1].items()
    )


def run_rows(job: Job, rows: Sequence[Row], rounds: int) -> list[Samples]:
    results = [Samples(row) for row in rows]
    for index in range(rounds):
        for samples in reversed(results) if index % 2 else results:
            if samples.failure is None:
                print(
                    f"Round {index + 1}/{rounds}, {samples.row.name}: ", end="", file=sys.stderr, flush=True
                )
                progress(_run_round(job, samples))
    return results
