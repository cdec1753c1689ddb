"""`stretto.profile`, and the Chrome JSON that it writes."""

import itertools
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from stretto.base import tracing
from stretto.base.files import replacing
from stretto.base.stats import common_path, join_scopes
from stretto.base.work import Work

FORMAT_VERSION = 1
MAX_DEPTH = 32  # of module paths
_TICKS = (
    8  # in a microsecond. Such times are exact in binary and in nanoseconds, so no span leaves its parent.
)


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes a trace of all compiled calls that run inside the block, on any thread, for ui.perfetto.dev.

    The file appears, whole, when the block ends, also if it ends with an exception.
    """
    target = _check(path)
    trace = tracing.Trace()
    try:
        with tracing.collecting(trace):
            yield
    finally:
        with replacing(target, "utf-8") as file:
            _write(trace, file)
    if trace.dropped_steps:
        warnings.warn(
            f"{target} lacks the last {trace.dropped_steps:,} steps: a trace holds {tracing.MAX_STEPS:,}",
            stacklevel=3,
        )


def _check(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path; got {type(path).__name__}")
    target = Path(path).absolute()  # the block may change the working directory
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"path must name a file; got the folder {os.fspath(path)!r}")
    folder = target.resolve().parent
    written = [target] if target.exists() else []
    if target.is_file() or not written:
        if not folder.is_dir():
            raise FileNotFoundError(f"path must lie in a folder that exists; got {os.fspath(path)!r}")
        written.append(folder)
    if not all(os.access(each, os.W_OK) for each in written):
        raise PermissionError(f"path must be writable; got {os.fspath(path)!r}")
    return target


class _Step(NamedTuple):
    path: tuple[str, ...]  # the full name of each module around it, from the component inwards
    start: int
    end: int
    work: Work
    seconds: float


def _write(trace: tracing.Trace, file: IO[str]) -> None:
    about = {"stretto_trace_version": FORMAT_VERSION, "dropped_steps": trace.dropped_steps}
    process = {"ph": "M", "name": "process_name", "pid": os.getpid(), "args": {"name": "stretto"}}
    file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [\n{json.dumps(process)}')
    for (thread, name), calls in trace.calls.items():
        title = {"ph": "M", "name": "thread_name", "args": {"name": name}}
        for event in itertools.chain([title], _thread_events(calls, trace.start)):
            file.write(",\n" + json.dumps(event | {"pid": os.getpid(), "tid": thread}))
    file.write("\n]}\n")


def _thread_events(calls: Sequence[tracing.Call], origin: float) -> Iterator[dict[str, Any]]:
    """A call inside another, such as a child of a Python `forward`, does not repeat the modules around it."""
    around: list[_Step] = []
    for call in sorted(calls, key=lambda call: (call.start, -call.end)):
        steps = _place(call, origin)
        while around and around[-1].end <= steps[0].start:
            around.pop()
        outer = around[-1].path if around else ()
        yield from _nest(steps, len(common_path([outer, *{step.path for step in steps}])))
        if _is_python(steps[0].work):
            around.append(steps[0])


def _is_python(work: Work) -> bool:
    return work.detail == "Python forward"


def _place(call: tracing.Call, origin: float) -> list[_Step]:
    """Steps follow one another without gaps. The time of a Python `forward` leaves out its children's."""
    bounds = itertools.accumulate(call.times, initial=call.start)
    moments = [call.start, call.end] if _is_python(call.steps[0]) else bounds
    ticks = [round((min(moment, call.end) - origin) * 1e6 * _TICKS) for moment in moments]
    return [
        _Step(_path(call.component, join_scopes(call.scope, work.scope)), start, end, work, seconds)
        for work, seconds, (start, end) in zip(call.steps, call.times, itertools.pairwise(ticks), strict=True)
    ]


def _path(component: str, scope: str) -> tuple[str, ...]:
    """A member of a list, such as blocks.0, is one level, since the list does no work of its own."""
    names = [component or "module"]
    for part in filter(None, scope.split(".")):
        outer = (
            names.pop() if part.isdigit() and len(names) > 1 and not names[-1][-1].isdigit() else names[-1]
        )
        names.append(f"{outer}.{part}")
    return tuple(names[:MAX_DEPTH])


def _nest(steps: Sequence[_Step], depth: int) -> Iterator[dict[str, Any]]:
    """Parents come before their children, which decides their order where the times are equal."""
    for module, members in itertools.groupby(steps, lambda step: step.path[depth : depth + 1]):
        run = list(members)
        if module:
            yield _span(module[0], "module", run[0].start, run[-1].end)
            yield from _nest(run, depth + 1)
        else:
            yield from map(_step_event, run)


def _span(name: str, category: str, start: int, end: int) -> dict[str, Any]:
    return {"ph": "X", "name": name, "cat": category, "ts": start / _TICKS, "dur": (end - start) / _TICKS}


def _step_event(step: _Step) -> dict[str, Any]:
    work = step.work
    if work.detail == tracing.COMPILATION:
        return _span(work.name, "compile", step.start, step.end)
    if work.refusal == tracing.COMMUNICATION:
        return _span(work.name, "communication", step.start, step.end) | {"args": {"detail": work.detail}}
    rate = work.flops / step.seconds / 1e9 if step.seconds > 0 else 0.0
    details = {"detail": work.detail, "GFLOP/s": round(rate, 3)}
    if work.native:
        return _span(work.name, "kernel", step.start, step.end) | {"args": details}
    span = _span(f"{work.name} (PyTorch)", "pytorch", step.start, step.end)
    return span | {"args": details | {"reason": work.refusal}}
