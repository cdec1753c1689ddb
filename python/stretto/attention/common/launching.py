"""One call of a CPU kernel on a backend's behalf."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from stretto import _core
from stretto.attention.common import kernels
from stretto.attention.common.backend import Attention
from stretto.base import tracing
from stretto.base.work import Work
from stretto.capture.trace import thread_state


def launch(
    backend: Attention | type[Attention],
    operands: Sequence[Tensor],
    scale: float | None,
    run: Callable[[_core.AttentionCall], object],
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Gives the output and the lse that `run` fills, and enters the call in any open `stretto.profile`."""
    start = time.perf_counter()
    query, key, value = operands
    precision = thread_state.step_precision()
    kernel, output, lse = kernels.prepare(
        query, key, value, scale, return_lse=return_lse, precision=precision or "exact"
    )
    run(kernel)
    record(backend.name, query, key, start)
    return output, lse


def record(backend: str, query: Tensor, key: Tensor, start: float) -> None:
    if tracing.traces and thread_state.step_precision() is None:  # a compiled module enters its own steps
        work = Work("attention", f"{list(query.shape)} to {list(key.shape)}", "", True, "", 0, 0, 0)
        tracing.add(f"stretto.attention.{backend}", "", [work], [time.perf_counter() - start], start)
