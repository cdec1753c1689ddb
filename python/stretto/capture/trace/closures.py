"""Closures for the operators that stay with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.base.layout import Layout
from stretto.capture.lowering.builder import Closure
from stretto.capture.lowering.registry import map_arguments


@dataclass
class Draw:
    """The closure of a random operator, which takes one of the call's generators."""

    closure: Closure
    generator: int  # its position among the leaves

    def __call__(self, *tensors: torch.Tensor, **overrides: Any) -> Any:
        return self.closure(*tensors, **overrides)


def with_layouts(op: Any, layouts: Sequence[Layout], writes_first: bool) -> Callable[..., Any]:
    """Gives `op` its tensors laid out and placed as in eager, and a copy of the one that it writes.

    The planner may choose any strides, but some kernels count on their caller's `contiguous()`, and random
    numbers fill a tensor in the order of its memory.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        pending = iter(enumerate(layouts))

        def conform(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            position, layout = next(pending)
            fits = item.stride() == layout.strides and item.device == layout.device
            if fits and not (writes_first and position == 0):
                return item
            return _copy_as(item, layout)

        args, kwargs = map_arguments(conform, (args, kwargs))
        return op(*args, **kwargs)

    return run


def _copy_as(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=tensor.dtype, device=layout.device)
    once = tuple(slice(None) if stride else slice(0, 1) for stride in layout.strides)  # of broadcast elements
    copy[once].copy_(tensor[once])
    return copy


def view_of_copy(op: Any, args: Any, kwargs: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Views that change the dtype need contiguous, aligned memory."""
    return lambda tensor: op(tensor.clone(memory_format=torch.contiguous_format), *args, **kwargs)
