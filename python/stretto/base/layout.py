"""A tensor's description, without its values."""

from typing import NamedTuple

import torch


def device_of(tensor: torch.Tensor) -> torch.device:
    """Also of the meta tensor that predicts an operator's result."""
    return getattr(tensor, "fake_device", None) or tensor.device


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), device_of(tensor))
