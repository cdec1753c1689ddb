"""One model in one process: eager and each of Stretto's modes, call by call in turns."""

import os
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from stretto import _core, api
from stretto.base.report import Report
from stretto.bench import operations, peaks, turns, workload
from stretto.bench.cpu import targets
from stretto.bench.inputs import relative_error
from stretto.bench.job import Job
from stretto.bench.operations import Operation
from stretto.bench.workload import Workload

Call = Callable[[], np.ndarray]


class _Compiled:
    """A twin of the model in one of Stretto's modes, which notes the operations of each timed call."""

    def __init__(self, module: Workload, job: Job, mode: targets.Mode) -> None:
        twin = workload.twin(module)
        self._model = api.compile(twin.model, precision=mode.precision, freeze=mode.freeze)
        self._products = mode.products
        self._totals: operations.Totals = {}
        self.call = workload.bind(twin, job, job.parts[0])

    def plan(self) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """A call that may plan, which is when STRETTO_PRODUCTS is read. Gives its output and operations."""
        with mock.patch.dict(os.environ, STRETTO_PRODUCTS=self._products):
            return self.call(), self.last_operations()

    def last_operations(self) -> list[dict[str, Any]]:
        report = self.report()
        before, self._totals = self._totals, operations.totals(report.operations)
        return operations.mean_since(before, report.operations, 1)

    def report(self) -> Report:
        return api.explain(self._model)


def _eager_calls(module: Workload, job: Job, dtype: str) -> dict[str, Call]:
    name = "eager" if dtype == job.dtype else "eager-fp32"
    calls = {name: workload.bind(module, job, job.parts[0], dtype)}
    if workload.convolutions(module):
        workload.make_channels_last(twin := workload.twin(module))
        calls[f"{name}-channels-last"] = workload.bind(twin, job, job.parts[0], dtype)
    return calls


def _large(called: Sequence[Operation], rates: peaks.Peaks) -> dict[str, Any]:
    large = operations.large_against_peak(called, rates)
    # The first shape in a detail ends with the head size.
    size = f",{targets.ATTENTION_HEAD_SIZE}"
    attention = operations.large(called, "attention")
    if of_size := [each for each in attention if each["detail"].partition("]")[0].endswith(size)]:
        large["attention_128"] = operations.against_peak(of_size, rates)
    return large


def _inside(
    report: Report,
    rounds: Sequence[Sequence[Operation]],
    seconds: Sequence[float],
    rates: Sequence[peaks.Peaks],
) -> dict[str, Any]:
    """Each figure is that of its median round."""
    handed = {each.name for each in report.fallbacks if each.reason == _core.HANDED_TO_ONEDNN}
    in_kernels = [
        sum(op["seconds"] for op in each if op["native"] or op["name"] in handed) for each in rounds
    ]
    large = list(map(_large, rounds, rates))
    return {
        "compile_seconds": report.compile_seconds,
        "native_share_of_arithmetic": report.native_fraction,
        "serial_share_of_time": median(
            1 - part / whole for part, whole in zip(in_kernels, seconds, strict=True)
        ),
        "left_to_pytorch": sorted({each.reason for each in report.fallbacks} - {_core.HANDED_TO_ONEDNN}),
        "large": {
            kind: sorted((each[kind] for each in large), key=lambda x: x["share_of_peak"])[len(large) // 2]
            for kind in large[0]
        },
        "operations": rounds[-1],
    }


def _coarse_share(compiled: _Compiled, threads: int) -> float:
    """The share of the arithmetic in operations that could not keep many threads busy."""
    torch.set_num_threads(targets.MANY_THREADS)
    try:
        _, called = compiled.plan()
    finally:
        torch.set_num_threads(threads)
    coarse = sum(each["flops"] for each in called if each["tasks"] < targets.MANY_THREADS)
    return float(coarse / sum(each["flops"] for each in called))


def _rivals(module: Workload, job: Job, kind: str) -> tuple[dict[str, Call], np.ndarray]:
    """Eager's calls, and the float32 output. Without bf16 products, eager is far faster in float32."""
    wide = workload.twin(module).float()
    expected = workload.bind(wide, job, job.parts[0], "float32")()
    if kind == targets.WITHOUT_BF16:
        return _eager_calls(wide, job, "float32"), expected
    return _eager_calls(module, job, job.dtype), expected


def _take_turns(
    eager: Mapping[str, Call], ours: Mapping[str, _Compiled], rounds: int, arithmetics: set[str], threads: int
) -> tuple[dict[str, list[float]], dict[str, list[Any]], list[dict[str, float]]]:
    """For each round: everyone's seconds, Stretto's operations, and the peaks."""
    calls = {**eager, **{name: each.call for name, each in ours.items()}}
    timed, rates = [], [peaks.measure(arithmetics, threads)]
    called: dict[str, list[Any]] = {name: [] for name in ours}
    for index in range(rounds):
        timed.append(turns.one_round(calls, index))
        rates.append(peaks.measure(arithmetics, threads))
        for name, each in ours.items():
            called[name].append(each.last_operations())
    return turns.by_rival(timed), called, list(map(peaks.between, rates, rates[1:]))


def compare(job: Job, kind: str, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(job.threads)
    (part,) = job.parts
    module = workload.build(job.model, part, job.shape, job.dtype)
    eager, expected = _rivals(module, job, kind)
    errors = {name: relative_error(call(), expected) for name, call in eager.items()}
    modes = targets.modes_of(kind, is_transformer=part in ("transformer", "text_encoder"))
    ours = {name: _Compiled(module, job, mode) for name, mode in modes.items()}
    arithmetics: set[str] = set()
    for name, each in ours.items():
        output, first = each.plan()
        errors[name] = relative_error(output, expected)
        arithmetics |= set(operations.flops_by_arithmetic(first))

    seconds, called, rates = _take_turns(eager, ours, rounds, arithmetics, job.threads)
    baseline = turns.fastest({name: seconds[name] for name in eager})
    results = {
        name: {
            "seconds": seconds[name],
            "error": errors[name],
            "against_eager": turns.ratio(seconds[baseline], seconds[name]),
            **_inside(each.report(), called[name], seconds[name], rates),
        }
        for name, each in ours.items()
    }
    own_kernels = ours.get(targets.OUR_PRODUCTS) or ours[targets.DEFAULT]
    return {
        "baseline": baseline,
        "eager": {name: {"seconds": seconds[name], "error": errors[name]} for name in eager},
        "modes": results,
        "peaks_gops": rates,
        "coarse_share_of_arithmetic": _coarse_share(own_kernels, job.threads),
    }
