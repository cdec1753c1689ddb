"""`stretto.compile` on the model as diffusers builds it."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from stretto import api, profiling
from stretto.base.report import Report
from stretto.bench import workload
from stretto.bench.engines import Call, Engine
from stretto.bench.job import Job
from stretto.bench.operations import flops_by_arithmetic, mean_since, totals


class Stretto(Engine):
    def __init__(self, job: Job, part: str) -> None:
        super().__init__(job, part)
        torch.set_num_threads(job.threads)
        self.module = workload.place_part(job, part)

    def start(self) -> Call:
        api.compile(self.module.model, precision=self.job.row.precision, freeze=self.job.row.freeze)
        self._call = workload.bind(self.module, self.job, self.part)
        return self._call

    def arithmetic(self) -> dict[str, float]:
        flops = flops_by_arithmetic(map(vars, api.explain(self.module.model).operations))
        return {name: count / sum(flops.values()) for name, count in flops.items()}

    def before_timed_calls(self) -> None:
        self._before = totals(api.explain(self.module.model).operations)

    def details(self, calls: int) -> dict[str, Any]:
        report = api.explain(self.module.model)
        details = {
            "compile_seconds": report.compile_seconds,
            "native_fraction": report.native_fraction,
            "operations": mean_since(self._before, report.operations, calls),
        }
        return details if self.job.on_cpu else details | self._details_on_accelerator(report, calls)

    def _details_on_accelerator(self, report: Report, calls: int) -> dict[str, Any]:
        """Steps have times only in a profiled call, which waits for the device after each."""
        timed = mean_since(self._before, report.operations, calls)
        with tempfile.TemporaryDirectory() as scratch, profiling.profile(Path(scratch, "trace.json")):
            self._call()
        profiled = api.explain(self.module.model).operations
        return {
            "graph_replays": sum(each["calls"] for each in timed if each["name"] == "graph replay"),
            "left_to_pytorch": list(dict.fromkeys(each.reason for each in report.fallbacks)),
            "operations": mean_since(totals(report.operations), profiled, 1),
        }


ENGINE = Stretto
