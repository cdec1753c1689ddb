"""What the compiler asks about the device that a tensor is on. It probes no hardware: the tensor is there."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

CPU = torch.device("cpu")
_BUILT_INTO_TORCH = ("cuda", "mps", "xpu")
_NOT_EVERYWHERE = (torch.float64, torch.complex64, torch.complex128, torch.bfloat16)


def accelerator_types() -> tuple[str, ...]:
    """Those whose tensors are strided memory. Vendors' packages and plugins name the last."""
    return (*_BUILT_INTO_TORCH, torch._C._get_privateuse1_backend_name())


def why_unplanned(device: torch.device) -> str | None:
    is_planned = device.type == "cpu" or device.type in accelerator_types()
    return None if is_planned else f"is on {device}, whose tensors are not planned"


@functools.cache
def computes_in(device: torch.device, dtype: torch.dtype) -> bool:
    if device == CPU or dtype not in _NOT_EVERYWHERE:
        return True
    try:
        return (torch.ones(1, dtype=dtype, device=device) + 1).dtype is dtype  # some convert it silently
    except (TypeError, RuntimeError):
        return False


def module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`."""
    return getattr(torch, device.type, None)


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    guard = getattr(module_of(device), "device", None)
    return guard(device) if callable(guard) else nullcontext()


def synchronize(device: torch.device) -> None:
    """Waits for the current stream, if there is one: a wait for all would end another thread's capture."""
    module = module_of(device)
    stream = getattr(module, "current_stream", lambda: None)()
    getattr(stream if hasattr(stream, "synchronize") else module, "synchronize", lambda: None)()


def like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Empty, and with the same strides, which a plan has been told."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def span(tensor: torch.Tensor) -> int:
    """The elements of its storage from its first to its last, with any gaps."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_` between equal strides, which may make elements overlap."""
    if not source.is_contiguous() and source.numel():
        flat = (span(source),), (1,)
        target.as_strided(*flat).copy_(source.as_strided(*flat))
        return target
    return target.copy_(source)


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if tensor.device == device else fill(like(tensor, device), tensor)


def is_capturing() -> bool:
    """Whether this thread's work is going into a graph. Starts no device."""
    for kind in accelerator_types():
        module = vars(torch).get(kind)
        test = getattr(module, "is_current_stream_capturing", None)
        if test is not None and getattr(module, "is_initialized", bool)() and test():
            return True
    return False


def autocast_types() -> tuple[str, ...]:
    """The device types for which autocast is on."""
    return tuple(filter(torch.is_autocast_enabled, ("cpu", *accelerator_types())))


def describe_autocast() -> tuple[Any, ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in autocast_types())
