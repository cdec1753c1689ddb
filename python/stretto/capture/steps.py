"""Python functions that a recording keeps whole, each as one step of its plan."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stretto.base.errors import FallbackError
from stretto.base.layout import Layout
from stretto.base.work import Work
from stretto.capture.lowering.builder import as_tensors
from stretto.capture.replay.override import Call
from stretto.capture.trace import thread_state


def step(
    call: Call,
    work: Work,
    function: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    results: Sequence[Layout],
) -> list[torch.Tensor]:
    """`function(*tensors)`, now or at every replay, which `explain` lists as `work`.

    A recording keeps the function, which must therefore hold no tensor of the call.
    """
    if (recorder := thread_state.recorder()) is not None:
        return recorder.add_step(work, function, tensors, results)  # type: ignore[no-any-return]
    if work.native and thread_state.passing_through():
        work = work._replace(native=False, refusal="PyTorch runs the whole call")
    elif call.strict and not work.native and not thread_state.passing_through():
        raise FallbackError(f"strict=True, but PyTorch would run {work.name}: {work.refusal}")
    start = time.perf_counter()
    with thread_state.accounted_apart(), thread_state.at_precision(call.precision):
        result = as_tensors(function(*tensors))
    call.stats.add_call([work._replace(scope=call.scope)], [time.perf_counter() - start], start)
    return result
