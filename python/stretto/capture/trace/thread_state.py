"""What each thread is in the middle of: recording, or running a `forward` in Python."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _get_current_function_mode_stack
from torch.overrides import _pop_mode_temporarily as _pop_function_mode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

from stretto.base import devices, interrupts
from stretto.base.collector import collection_paused
from stretto.capture.trace.flops import FlopMeter

Result = TypeVar("Result")

# Held while a module's state is walked, recorded or wrapped: a recording may change it for a moment.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit such a moment
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def exclusively(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function` under the lock, undisturbed. Ctrl-C does stop the wait for the lock."""

    def locked() -> Result:
        # Python 3.14 can raise KeyboardInterrupt between a `with` statement's acquiring and its body.
        while not lock.acquire(timeout=0.02):
            interrupts.deliver()
        try:
            with collection_paused():
                return function(*args)
        finally:
            lock.release()

    return interrupts.held(locked)


class OwnMode(TorchFunctionMode):
    """A mode that is for one Python `forward`, and not for the wrappers that it calls."""


@dataclass
class Frame:
    passes_through: bool  # wrappers called from here act as if they were not there
    seconds_in_wrappers: float = 0.0
    scope: str | None = None  # of the operators being recorded, where no module's call shows it


class _Current(threading.local):
    frame: Frame | None = None
    recorder: Any = None
    precision: str | None = None


_current = _Current()


def passing_through() -> bool:
    return _current.frame is not None and _current.frame.passes_through


def after_graph_break() -> bool:
    return _current.frame is not None and not _current.frame.passes_through


def scope() -> str | None:
    return None if _current.frame is None else _current.frame.scope


def recorder() -> Any:
    """The one at work on this thread, or None."""
    return _current.recorder


@contextmanager
def recorded_by(recorder: Any) -> Iterator[None]:
    outer, _current.recorder = _current.recorder, recorder
    try:
        yield
    finally:
        _current.recorder = outer


def step_precision() -> str | None:
    """For a kernel called from Python: that of the compiled module of which it is a step, if it is one."""
    return _current.precision


@contextmanager
def at_precision(precision: str) -> Iterator[None]:
    outer, _current.precision = _current.precision, precision
    try:
        yield
    finally:
        _current.precision = outer


@contextmanager
def entered(passes_through: bool) -> Iterator[Frame]:
    outer = _current.frame
    frame = _current.frame = Frame(passes_through)
    try:
        yield frame
    finally:
        _current.frame = outer


@contextmanager
def accounted_apart() -> Iterator[None]:
    """Keeps a wrapper's time and arithmetic out of those of the Python `forward` that calls it."""
    start = time.perf_counter()
    try:
        with ExitStack() as popped:
            if isinstance(_get_current_dispatch_mode(), FlopMeter):
                popped.enter_context(_pop_mode_temporarily())
            while isinstance(_get_current_function_mode(), OwnMode):
                popped.enter_context(_pop_function_mode())
            yield
    finally:
        if _current.frame is not None:
            _current.frame.seconds_in_wrappers += time.perf_counter() - start


def under_dynamo() -> bool:
    """Dynamo may skip the frame of a wrapper, and would go on to compile those of the recorder."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


def find_obstacle() -> str | None:
    """What keeps a recording from being made or replayed on this thread now."""
    return find_observer() or ("a graph capture" if devices.is_capturing() else None)


def find_observer() -> str | None:
    """What, on this thread, needs to see each of PyTorch's operators."""
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform or forward-mode differentiation"
    for mode in (*_get_current_dispatch_mode_stack(), *_get_current_function_mode_stack()):
        if not isinstance(mode, DeviceContext | FlopMeter):
            return type(mode).__name__
    return None
