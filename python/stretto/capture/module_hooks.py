"""Keeps a module compiled when other code replaces its `forward`, and gives a shallow copy its own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from stretto.capture.guards import graph_breaks
from stretto.capture.trace import thread_state


class Entry(graph_breaks.Entry):
    """Lies where `nn.Module.__call__` looks first, so it sees the calls that no longer reach the wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __bool__(self) -> bool:
        """peft refuses to prepare a hot swap if it finds what `nn.Module.compile` puts here."""
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # `_adopt` makes a new one

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.wrapper
        if thread_state.under_dynamo():
            return wrapper.module._call_impl(*args, **kwargs)
        module = sys._getframe(1).f_locals.get("self", wrapper.module)
        if module is not wrapper.module:  # it was given the other's `__dict__`
            del vars(module)[graph_breaks.ENTRY]
            _adopt(module)
        elif vars(module).get("forward") is not wrapper and not thread_state.passing_through():
            return wrapper.call_when_replaced(args, kwargs)
        return module._call_impl(*args, **kwargs)


def install(module: nn.Module, wrapper: Any) -> None:
    present = vars(module).get(graph_breaks.ENTRY)
    if present is None or (isinstance(present, Entry) and present.wrapper is not wrapper):
        vars(module)[graph_breaks.ENTRY] = Entry(wrapper)


def uninstall(module: nn.Module) -> None:
    if isinstance(vars(module).get(graph_breaks.ENTRY), Entry):
        del vars(module)[graph_breaks.ENTRY]


def _adopt(module: nn.Module) -> None:
    """Takes a module that has just been copied or unpickled."""
    wrapper: Any = vars(module).get("forward")
    if isinstance(wrapper, graph_breaks.Wrapper):
        if wrapper.module is not module:
            wrapper = vars(module)["forward"] = wrapper.copy_for(module)
        install(module, wrapper)


@functools.cache
def prepare_modules() -> None:
    """`copy.copy` and `DataParallel` copy a `__dict__`, whose `forward` would run the original."""
    set_state: Callable[..., None] = nn.Module.__setstate__
    replicate: Callable[..., nn.Module] = nn.Module._replicate_for_data_parallel

    @functools.wraps(set_state)
    def set_own_state(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        _adopt(module)

    @functools.wraps(replicate)
    def replicate_apart(module: nn.Module) -> nn.Module:
        _adopt(replica := replicate(module))
        return replica

    nn.Module.__annotations__.pop(graph_breaks.ENTRY, None)  # TorchScript raises if it has to read this one
    nn.Module.__setstate__ = set_own_state  # type: ignore[method-assign, assignment]
    nn.Module._replicate_for_data_parallel = replicate_apart  # type: ignore[method-assign, assignment]
