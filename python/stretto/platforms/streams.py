"""Streams and events for the CPU, with the methods of `torch.cuda`'s.

PyTorch's CPU operators run at once, on the calling thread. So a thread's current stream is always drained: a
call on it returns when its work is done, and `submit` on any other returns at once.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stretto import _core


class _ThreadState(threading.local):
    current: CpuStream | None = None
    serving: CpuStream | None = None  # whose work this thread is running
    exits = False  # whether it has run `_finish`


_thread = _ThreadState()


class CpuEvent:
    """A point in a stream. One that was never recorded counts as reached."""

    def __init__(self) -> None:
        self._point: _core.Event | None = None

    def record(self, stream: CpuStream | None = None) -> None:
        (stream or current_stream()).record_event(self)

    def wait(self, stream: CpuStream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        """Whether it is reached."""
        return self._point is None or self._point.reached()

    def synchronize(self) -> None:
        """Waits until it is reached. Raises RuntimeError if work before it has failed."""
        if self._point is not None:
            self._point.wait()

    def elapsed_time(self, end_event: CpuEvent) -> float:
        """The milliseconds from this event to that one. Waits for both."""
        if self._point is None or end_event._point is None:
            raise RuntimeError("both events must have been recorded")
        return (end_event._point.seconds() - self._point.seconds()) * 1000


class CpuStream:
    """Runs functions in order, on a thread of its own.

    Once one raises, the stream has failed for good: later ones are skipped, and waiting for any of them, from
    a thread or from another stream, raises RuntimeError with the traceback.
    """

    def __init__(self) -> None:
        self._queue = _core.Stream()

    def submit(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> CpuEvent:
        """Queues the call, under the caller's grad, inference and autocast modes. Gives its event."""
        if not callable(function):
            raise TypeError(f"function must be callable; got {function!r}")
        modes = _torch_modes()

        def work() -> None:
            _thread.current = _thread.serving = self
            try:
                with modes():
                    function(*args, **kwargs)
            finally:
                _thread.current = _thread.serving = None

        event = CpuEvent()
        if _thread.serving is self:  # work on a stream is in order with it already
            function(*args, **kwargs)
            event._point = _core.Event()
        else:
            _watch_process()
            event._point = self._queue.enqueue(work)
            if _thread.exits:  # in a later exit handler
                _finish()
            self._drain_if_current()
        return event

    def record_event(self, event: CpuEvent | None = None) -> CpuEvent:
        event = event or CpuEvent()
        event._point = _core.Event() if _thread.serving is self else self._queue.record()
        self._drain_if_current()
        return event

    def wait_event(self, event: CpuEvent) -> None:
        """Holds later work back until the event, as last recorded, is reached."""
        if not isinstance(event, CpuEvent):
            raise TypeError(f"event must be a CpuEvent; got {event!r}")
        if _thread.serving is self:
            event.synchronize()
        elif event._point is not None:
            self._queue.wait(event._point)
            self._drain_if_current()

    def wait_stream(self, stream: CpuStream) -> None:
        """Holds later work back until `stream` has done what it holds now."""
        self.wait_event(_checked(stream).record_event())

    def query(self) -> bool:
        """Whether all its work is done."""
        return self._queue.last().reached()

    def synchronize(self) -> None:
        if _thread.serving is not self:
            self._queue.last().wait()

    def _drain_if_current(self) -> None:
        if _thread.current is self:
            self.synchronize()


class _DefaultStream(CpuStream):
    """The calling thread itself. It queues nothing, so it cannot fail and survives a fork."""

    def __init__(self) -> None:
        pass

    def submit(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> CpuEvent:
        function(*args, **kwargs)
        return self.record_event()

    def record_event(self, event: CpuEvent | None = None) -> CpuEvent:
        event = event or CpuEvent()
        event._point = _core.Event()
        return event

    def wait_event(self, event: CpuEvent) -> None:
        event.synchronize()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


_DEFAULT = _DefaultStream()


def current_stream() -> CpuStream:
    return _thread.current or _DEFAULT


@contextmanager
def made_current(stream: CpuStream) -> Iterator[None]:
    """The block runs after what the stream holds."""
    _checked(stream).synchronize()
    before, _thread.current = _thread.current, stream
    try:
        yield
    finally:
        _thread.current = before
    current_stream().synchronize()  # which the block may have given work


def _checked(stream: CpuStream) -> CpuStream:
    if not isinstance(stream, CpuStream):
        raise TypeError(f"stream must be a CpuStream; got {stream!r}")
    return stream


def _torch_modes() -> Callable[[], ExitStack]:
    """Gives a way to enter, on another thread, the modes that torch keeps for this one."""
    torch = sys.modules.get("torch")
    if torch is None:
        return ExitStack
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None

    def enter() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        if autocast:
            stack.enter_context(torch.autocast("cpu", autocast))
        return stack

    return enter


def _finish() -> None:
    _thread.exits = True
    try:
        _core.finish_streams()
    except BaseException:
        _core.cancel_streams()
        try:
            _core.finish_streams()
        except BaseException:  # Python cannot shut down around a function that is still running.
            try:
                sys.stdout.flush()
            finally:
                os._exit(130)
        raise


def _finish_after_threads() -> None:
    this = threading.current_thread()
    while others := [t for t in threading.enumerate() if t is not this and not t.daemon and t.is_alive()]:
        others[0].join()
    _finish()


def _finish_in_child() -> None:
    """A child runs its finalizers after joining its threads, but before that in older Pythons."""
    if threading.main_thread().is_alive():
        threading.Thread(target=_finish_after_threads, daemon=False).start()
    else:
        _finish()


def _watch_process() -> None:
    """A forked child of multiprocessing runs none of its parent's exit handlers, only its own finalizers."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing and getattr(multiprocessing, "parent_process", lambda: None)():
        _add_finalizer(os.getpid())


@functools.cache
def _add_finalizer(pid: int) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, _finish_in_child, exitpriority=0)


atexit.register(_finish)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_core.forget_streams)  # whose work stays with the parent
