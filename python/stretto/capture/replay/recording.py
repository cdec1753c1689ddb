"""A recorded `forward`: its graph, the plans made from that, and their replay."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stretto import _core
from stretto.base import devices, interrupts
from stretto.base.errors import FallbackError
from stretto.base.log import logger
from stretto.base.lru import LRU
from stretto.base.stats import Stats, common_path
from stretto.base.work import Work
from stretto.capture.exceptions import ReplayFailed, describe_error
from stretto.capture.lowering.builder import Builder, as_tensors
from stretto.capture.replay.options import Options
from stretto.capture.replay.outputs import Outputs
from stretto.capture.trace import thread_state
from stretto.capture.trace.closures import Draw
from stretto.runtime import accelerator, cpu
from stretto.runtime.runner import RecordedGraph, Runner

MAX_PLANS = 4  # for different thread counts and precisions


class Planned(NamedTuple):
    runner: Runner
    steps: list[Work]
    fallbacks: list[Work]


class Recording:
    """Holds no argument or weight: each replay is given the leaves of its own call."""

    def __init__(self, builder: Builder, outputs: Outputs, name: str, draws: bool) -> None:
        device = builder.device
        self._closures = builder.closures
        self._sources = [s if isinstance(s, int) else devices.moved(s, device) for s in builder.sources]
        constants = {i for i, source in enumerate(builder.sources) if not isinstance(source, int)}
        lasting = frozenset(builder.weights | constants)
        self._program = RecordedGraph(builder.graph, device, outputs.buffers, lasting, builder.obstacle)
        self._python_steps = builder.steps
        self._outputs = outputs
        self._name = name
        self._draws = draws
        self._plans: LRU[Planned] = LRU(MAX_PLANS)

    def replay(
        self, leaves: Sequence[Any], options: Options, stats: Stats, kept: _core.KeptWeights | None
    ) -> Any:
        runner, steps, fallbacks = self._plan(options, stats, kept)
        refused = (
            [step for step in fallbacks if step.refusal != _core.HANDED_TO_ONEDNN] if options.strict else []
        )
        if refused:
            first = refused[0]
            raise FallbackError(
                f"strict=True, but PyTorch would run {len(refused)} of the operations of {self._name}, "
                f"starting with {first.name} in {first.scope or self._name}: {first.refusal}"
            )

        def host(call: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
            closure = self._closures[call]
            overrides = {"generator": leaves[closure.generator]} if isinstance(closure, Draw) else {}
            return as_tensors(closure(*tensors, **overrides))

        inputs = [leaves[s] if isinstance(s, int) else s for s in self._sources]
        start = time.perf_counter()
        generators = (
            [torch.default_generator, *(g for g in leaves if type(g) is torch.Generator)]
            if self._draws
            else []
        )
        states = [each.get_state() for each in generators]
        try:
            with torch.no_grad(), torch._C._DisableAutocast(), thread_state.at_precision(options.precision):
                buffers, times, notes = interrupts.allowed(runner.run, inputs, host)
        except (RuntimeError, IndexError, ValueError) as error:
            # A Python step may have talked to other ranks, and a bad index is fatal to a GPU's context.
            if self._python_steps or self._program.device != devices.CPU:
                raise
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            raise ReplayFailed(f"its replay raised {describe_error(error)}") from error
        stats.add_call(steps, times, start)
        if notes:
            stats.add_call(notes, [0.0] * len(notes))
        return self._outputs.build(leaves, buffers)

    def _describe(self, step: _core.Step, runner: Runner, options: Options) -> Work:
        work = Work(*(getattr(step, field) for field in Work._fields))
        if work.refusal in self._python_steps:
            return self._python_steps[work.refusal]._replace(scope=work.scope)
        if work.name == "attention" and work.native and options.override is not None:
            return work._replace(name="flash attention")  # beside the other backends
        return work._replace(refusal=runner.why_no_kernels) if runner.why_no_kernels else work

    def _plan(self, options: Options, stats: Stats, kept: _core.KeptWeights | None) -> Planned:
        device = self._program.device
        settings = (
            cpu.settings(options, kept) if device == devices.CPU else accelerator.settings(options, device)
        )
        planned = self._plans.get(settings)
        if planned is None:
            start = time.perf_counter()
            runner = settings.plan(self._program)
            steps = [self._describe(step, runner, options) for step in runner.steps]
            planned = Planned(runner, steps, [step for step in steps if not step.native])
            self._plans.put(settings, planned)
            scope = ".".join(common_path(scope.split(".") for scope in {step.scope for step in steps}))
            stats.add_compilation(time.perf_counter() - start, scope=scope, stage="plan")
            logger.info(
                "planned %s: %d steps, %d of them in PyTorch, and an arena of %.1f MB",
                *(self._name, len(steps), len(planned.fallbacks), runner.arena_bytes / 1e6),
            )
            logger.debug("the graph of %s:\n%s\nits plan:\n%s", self._name, self._program.graph, runner.graph)
        return planned
