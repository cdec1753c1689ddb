"""Runs a plan on the CPU's kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto import _core
from stretto.base.calls import capsule, is_interruptible
from stretto.runtime.runner import Host, PlanOptions, RecordedGraph, Result, Runner, store


class Settings(NamedTuple):
    threads: int
    precision: str
    native: bool
    kept: _core.KeptWeights | None
    onednn: bool

    def plan(self, program: RecordedGraph) -> Runner:
        return _CpuRunner(
            program,
            _core.Plan(program.graph, self.threads, self.precision, self.native, self.kept, self.onednn),
        )


def settings(options: PlanOptions, kept: _core.KeptWeights | None) -> Settings:
    onednn = torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()
    return Settings(torch.get_num_threads(), options.precision, options.native, kept, onednn)


class _CpuRunner:
    def __init__(self, program: RecordedGraph, plan: _core.Plan) -> None:
        self.graph, self.steps, self.arena_bytes = plan.graph, plan.steps, plan.arena_bytes
        self.why_no_kernels: str | None = None
        self._program = program
        self._plan = plan
        self._output_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in program.outputs)

    def run(self, inputs: list[Tensor], host: Host) -> Result:
        def compute(call: int, given: list[Any], wanted: list[Any]) -> None:
            store(host(call, *map(torch.from_dlpack, given)), wanted)

        _core.require_memory(min(self._output_bytes, 2**63 - 1))
        try:
            outputs = self._program.new_outputs()
        except RuntimeError as error:  # PyTorch's allocator has no error of its own on the CPU
            raise MemoryError(
                f"this call needs {self._output_bytes >> 20} MiB for its results, but the system refused it; "
                "use a smaller size or batch"
            ) from error
        capsules = [capsule(each) for each in inputs], [capsule(each) for each in outputs]
        return Result(outputs, self._plan.run(*capsules, compute, is_interruptible()))
