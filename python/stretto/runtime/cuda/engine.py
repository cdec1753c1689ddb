"""Runs a plan on the CUDA back end. Its first run compares every kernel's step with the step's definition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto import _core
from stretto.base.calls import capsule, is_interruptible
from stretto.runtime import agreement, definitions
from stretto.runtime.cuda import library, self_check
from stretto.runtime.runner import Host, RecordedGraph, store

_PRODUCTS = frozenset({"conv", "linear", "matmul"})


class CudaEngine:
    """An `Engine`, on PyTorch's current stream and with memory from its allocator."""

    def __init__(
        self, program: RecordedGraph, precision: str, off: dict[str, str], tf32: tuple[bool, bool]
    ) -> None:
        self._plan = library.context(program.device).plan(program.graph, precision, off, *tf32)
        self.graph, self.steps, self.arena_bytes = self._plan.graph, self._plan.steps, self._plan.arena_bytes
        self._program = program
        self._tf32 = dict.fromkeys(_PRODUCTS, tf32[0]) | {"conv": tf32[1]}
        self._nodes = self.graph.nodes
        self._definitions: dict[int, definitions.Definition] = {}
        self._is_checked = False
        self.obstacle: str | None = None

    def run(self, inputs: list[Tensor], host: Host, after_step: Callable[[], None] | None) -> list[Tensor]:
        device, checks = self._program.device, not self._is_checked

        def compute(call: int, given: list[Any], wanted: list[Any]) -> None:
            tensors = map(torch.from_dlpack, given)
            store(host(call, *tensors) if call >= 0 else [self._definition(-1 - call)(*tensors)], wanted)

        def inspect(index: int, given: list[Any], made: list[Any], failure: str) -> None:
            if self.steps[index].native and (checks or failure):
                self._check(
                    self.steps[index], [*map(torch.from_dlpack, given)], torch.from_dlpack(made[0]), failure
                )
            if after_step is not None:
                after_step()

        inputs, outputs = [library.aligned(each) for each in inputs], self._program.new_outputs()
        arena = torch.empty(max(self.arena_bytes, 1), dtype=torch.uint8, device=device)
        on_device = _core.OnDevice(
            capsule(arena), library.stream(device), inspect, checks or bool(after_step)
        )
        capsules = [capsule(each) for each in inputs], [capsule(each) for each in outputs]
        self._plan.run(*capsules, compute, is_interruptible(), on_device)
        self._is_checked = self.obstacle is None
        return outputs

    def _definition(self, node: int) -> definitions.Definition:
        if node not in self._definitions:
            self._definitions[node] = definitions.define(self.graph, self._nodes[node], self._program.device)
        return self._definitions[node]

    def _check(self, step: _core.Step, inputs: list[Tensor], output: Tensor, failure: str) -> None:
        """Puts a wrong output right, so that this very call is too. The next one gets another plan."""
        expected = self._definition(step.node)(*inputs)
        tolerance = max(
            agreement.tolerance_of(definitions.roundings(self.graph, self._nodes[step.node])),
            agreement.TF32 * self._tf32.get(step.name, False),
            agreement.INT8 * (step.name == "int8_linear"),
        )
        fault = f"failed: {failure}" if failure else agreement.compare([output], [expected], tolerance)
        self_check.judge(output.device, step.name, step.detail, fault)
        if fault:
            # Another thread may already have chosen this plan for its call.
            self.obstacle = "one of its kernels has been switched off"
            output.copy_(expected)
