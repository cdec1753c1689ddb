"""Times some products in one process: Stretto's kernel and its rivals, call by call in turns."""

import copy
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch

from stretto import api
from stretto.bench import machine, memory, operations, peaks, turns
from stretto.bench.inputs import relative_error
from stretto.bench.job import Job
from stretto.bench.products import rivals
from stretto.bench.products.shapes import Product

_STRETTO = "stretto"
# A peak takes longer to measure than most products do, so it serves for this long.
_PEAK_SECONDS = 3.0


class _RecentPeaks:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._known: dict[str, tuple[float, dict[str, float]]] = {}

    def __call__(self, arithmetics: Iterable[str]) -> dict[str, float]:
        rates: dict[str, float] = {}
        for name in arithmetics:
            if name not in self._known or time.monotonic() > self._known[name][0] + _PEAK_SECONDS:
                self._known[name] = (time.monotonic(), peaks.measure([name], self._threads))
            rates |= self._known[name][1]
        return rates


def _copies(layer: rivals.Layer, cold_bytes: int, rounds: int) -> int:
    """Enough that no call finds its weights in the cache: one for each round, unless fewer outgrow it."""
    if layer.weight is None:
        return 1
    return min(rounds, math.ceil(cold_bytes / layer.weight.numel()))  # a weight takes a byte at least


def _our_calls(
    layers: Sequence[rivals.Layer], inputs: list[torch.Tensor], precision: str
) -> list[rivals.Call]:
    calls = [
        partial(api.compile(each, precision=precision, freeze=precision == "int8"), *inputs)
        for each in layers
    ]
    for call in calls:
        call()  # records and plans
    return list(calls)


def _step_seconds(layer: rivals.Layer) -> float:
    return sum(each.seconds for each in api.explain(layer).operations)


def _take_turns(
    calls: Mapping[str, Sequence[rivals.Call]], layers: Sequence[rivals.Layer], rounds: int
) -> dict[str, list[float]]:
    """Stretto's time is that of its steps: a model pays for entering a plan once, and not for each layer."""
    timed = []
    for index in range(rounds):
        turn = index % len(layers)
        before = _step_seconds(layers[turn])
        seconds = turns.one_round({name: each[turn] for name, each in calls.items()}, index)
        timed.append(seconds | {_STRETTO: _step_seconds(layers[turn]) - before})
    return turns.by_rival(timed)


def _measure(
    job: Job, product: Product, precision: str, rounds: int, recent: _RecentPeaks, evictor: torch.Tensor
) -> dict[str, Any]:
    dtype = getattr(torch, job.dtype)
    their_name = job.dtype if machine.has_products(job.dtype) else "float32"
    their_dtype = getattr(torch, their_name)
    layer, inputs = rivals.Layer(product, dtype), rivals.make_inputs(product, dtype)
    layers = [copy.deepcopy(layer) for _ in range(_copies(layer, evictor.nbytes, rounds))]
    their_inputs = rivals.converted(inputs, their_dtype)
    theirs = {
        name: [make(copy.deepcopy(layer).to(their_dtype), their_inputs) for _ in layers]
        for name, make in rivals.of(product, precision).items()
    }
    calls = {_STRETTO: _our_calls(layers, inputs, precision), **theirs}
    ran = [each for each in operations.mean_since({}, api.explain(layers[0]).operations, 1) if each["flops"]]
    expected = layer.float()(*rivals.converted(inputs, torch.float32)).numpy()
    errors = {name: relative_error(each[0]().float().numpy(), expected) for name, each in calls.items()}

    their_arithmetic = "int8" if rivals.INT8 in theirs else peaks.OF_DTYPE[their_name]
    arithmetics = {their_arithmetic, *operations.flops_by_arithmetic(ran)}
    before = recent(arithmetics)
    evictor.sum()
    seconds = _take_turns(calls, layers, rounds)
    rates = peaks.between(before, recent(arithmetics))

    rival = turns.fastest({name: seconds[name] for name in theirs})
    kernel = max(ran, key=lambda each: each["flops"]) | {"seconds": median(seconds[_STRETTO])}
    their_least = peaks.least_seconds({their_arithmetic: product.flops}, rates)
    return {
        "seconds": seconds,
        "errors": errors,
        "peaks_gops": rates,
        "rival": rival,
        "ratio": turns.ratio(seconds[rival], seconds[_STRETTO]),
        "rival_arithmetic": peaks.stand_in(their_arithmetic, rates),
        "rival_share_of_peak": their_least / median(seconds[rival]),
        "stretto": operations.against_peak([kernel], rates) | {"detail": kernel["detail"]},
    }


@torch.no_grad()
def compare(job: Job, shapes: list[dict[str, Any]], precision: str, rounds: int) -> list[dict[str, Any]]:
    torch.set_num_threads(job.threads)
    torch.manual_seed(0)
    memory.keep_freed()
    recent, evictor = _RecentPeaks(job.threads), torch.ones(2 * machine.l3_bytes() // 4)
    with mock.patch.dict(os.environ, STRETTO_PRODUCTS="stretto"):
        return [_measure(job, Product.from_json(each), precision, rounds, recent, evictor) for each in shapes]
