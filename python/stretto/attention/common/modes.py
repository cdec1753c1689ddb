"""PyTorch's modes, as they bear on attention: autocast, gradients and tracers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stretto.capture.functions import is_plain_inference
from stretto.capture.trace import thread_state

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 1 << 14  # of the kernels


def kernels_can_take(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> bool:
    if query.dtype not in KERNEL_DTYPES or not are_plain((query, key, value, *others)):
        return False
    is_empty = not (query.numel() and value.numel())
    return not is_empty and max(key.shape[-1], value.shape[-1]) <= _MAX_HEAD_SIZE


def are_plain(tensors: Sequence[Tensor | None], on_cpu: bool = True) -> bool:
    """Whether nothing needs to see PyTorch's operators, and the tensors' memory holds their values."""
    if torch.compiler.is_compiling() or not is_plain_inference(tensors, on_cpu) or _is_watched():
        return False
    for each in tensors:  # noqa: SIM110 (a generator would take as long as all the rest)
        if each is not None and (each.is_neg() or each._is_zerotensor()):
            return False
    return True


def _is_watched() -> bool:
    if not thread_state.after_graph_break():
        return thread_state.find_observer() is not None
    with thread_state.accounted_apart():  # which sets aside the compiler's own modes
        return thread_state.find_observer() is not None


def _is_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def autocast(query: Tensor, *others: Any) -> tuple[Any, ...]:
    """Casts as autocast does for PyTorch's attention."""
    tensors = (query, *others)
    if not torch._C._is_any_autocast_enabled() or not isinstance(query, Tensor):
        return tensors
    if not _is_autocast(query.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(query.device.type)
    return tuple(
        each.to(dtype) if getattr(each, "dtype", None) in KERNEL_DTYPES else each for each in tensors
    )


def without_autocast(query: Tensor) -> AbstractContextManager[Any]:
    """For products that have to stay in float32."""
    kind = query.device.type
    return torch.autocast(kind, enabled=False) if _is_autocast(kind) else nullcontext()


def widened(tensor: Tensor) -> Tensor:
    """float32, unless the caller chose float64: not every device has that."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()
