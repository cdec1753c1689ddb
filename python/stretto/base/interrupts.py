"""Makes Ctrl-C wait for a point from which a call can unwind.

Python raises KeyboardInterrupt between any two instructions, also in the middle of a `with` statement's entry
or of a `finally`. That would leave PyTorch's modes on the thread, or a module half restored. A second Ctrl-C
does not wait.
"""

import _signal  # `signal.getsignal` takes a hundred times as long
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from stretto import _core
from stretto.base.calls import is_interruptible

Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], Any]


# These are functions, since a `try` block that only assigns is the one thing that a signal cannot cut short.
class _Current(threading.local):
    handler: Handler | None = None  # the program's own, while ours stands in
    holding = False
    pending = False


_current = _Current()


def held(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function`. Ctrl-C takes effect in `allowed`, at `deliver`, or when it ends."""
    if _current.handler is not None:
        return _call(True, function, args)
    if not is_interruptible() or not callable(own := _signal.getsignal(_signal.SIGINT)):
        return function(*args)
    stand_in = partial(_handle, own)
    try:
        _current.handler, _current.holding = own, True
        _install(stand_in)
        return function(*args)
    finally:
        try:
            if _signal.getsignal(_signal.SIGINT) is stand_in:  # or `function` has set another
                _install(own)
        finally:
            pending = _current.pending
            _current.handler, _current.holding, _current.pending = None, False, False
            if pending:
                own(_signal.SIGINT, sys._getframe())


def allowed(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function`, which Ctrl-C may stop anywhere."""
    return function(*args) if _current.handler is None else _call(False, function, args)


def deliver() -> None:
    """A Ctrl-C that is waiting takes effect here."""
    if _current.pending and _current.handler is not None:
        _current.pending = False
        _current.handler(_signal.SIGINT, sys._getframe())


def _call(holding: bool, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    outer = _current.holding
    try:
        _current.holding = holding
        if not holding:
            deliver()
        return function(*args)
    finally:
        _current.holding = outer
        if holding and not outer:
            deliver()


def _handle(own: Handler, number: int, frame: FrameType | None) -> None:
    if _current.holding and not _current.pending:
        _current.pending = True
    else:
        _current.pending = False
        own(number, frame)


def _install(handler: Handler) -> None:
    try:
        _core.set_interrupt_handler(handler)
    except ValueError:  # in an embedded Python, `threading` may take another thread for the main one
        return
