"""What PyTorch's modes need in order to stay out of sight."""

import sys
import threading
from types import FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stretto.base.locks import fork_safe_lock

_lock = fork_safe_lock()
_entered: list[tuple[int, "OverlappingMode"]] = []  # with their threads


class OverlappingMode(TorchDispatchMode):
    """PyTorch keeps "a mode is active" in flags of the whole process, which each mode saves and restores.

    The later of two threads would save the other's "yes", and leave it set for good. So it takes over what
    the earlier one saved.
    """

    def __enter__(self) -> Any:
        with _lock:
            thread = threading.get_ident()
            is_outermost = torch._C._len_torch_dispatch_stack() == 0 and thread not in dict(_entered)
            super().__enter__()  # type: ignore[no-untyped-call]
            if is_outermost and _entered:
                for name, saved in vars(_entered[0][1]).items():
                    if name.startswith("old_") and name.endswith("_flags"):
                        getattr(self, name)[-1] = saved[0]
            _entered.append((thread, self))
        return self

    def __exit__(self, *error: Any) -> None:
        with _lock:
            _entered.remove((threading.get_ident(), self))
            super().__exit__(*error)  # type: ignore[no-untyped-call]


def unpatched(function: Any) -> Any:
    """The function that was called, for a `__torch_function__` that has just been given `function`.

    PyTorch looks that up by name. If a patch has taken the name and calls the original, it would run twice.
    """
    if type(function) is not FunctionType or function.__globals__.get("__name__", "").startswith("torch."):
        return function
    caller: Any = sys._getframe(2)
    if caller.f_code is not torch.overrides.handle_torch_function.__code__:
        names = (name for name, member in vars(torch.Tensor).items() if member is function)
        return getattr(torch._C.TensorBase, next(names, ""), function)
    called = caller.f_back
    if called.f_globals.get("__name__", "").startswith("torch.") and not called.f_code.co_freevars:
        return FunctionType(called.f_code, called.f_globals)
    return function
