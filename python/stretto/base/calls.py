"""What a direct call of a C++ kernel needs from PyTorch."""

import threading
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from stretto import _core


def capsule(tensor: torch.Tensor) -> Any:
    """A detached tensor keeps its storage alive even if another thread assigns to the original's `.data`."""
    return to_dlpack(tensor.detach())


def is_interruptible() -> bool:
    """Only the main thread runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


def execution() -> _core.Execution:
    return _core.Execution(torch.get_num_threads(), is_interruptible())
