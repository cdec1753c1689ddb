"""Graphs that write to their inputs. A plan writes to copies, and those are then copied back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stretto.base import devices
from stretto.capture.exceptions import GraphBreak


def find_written(run: Callable[..., Any], args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments that `run` changes, found on fake tensors."""
    try:
        with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_fallback_kernels=False):
            fakes = [
                devices.like(each, each.device) if isinstance(each, torch.Tensor) else each for each in args
            ]
            run(*fakes)
    except (Exception, GraphBreak):  # the recording has met the same obstacle, and names it
        return ()
    tensors = [(i, fake) for i, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)]
    if any(
        (t.shape, t.stride(), t.storage_offset()) != (args[i].shape, args[i].stride(), 0) for i, t in tensors
    ):
        return ()  # copying back cannot repeat a change of shape, which the recording has named too
    return tuple(i for i, fake in tensors if fake._version)


def shares_memory(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether a write would show through another argument, which a write to a copy would not."""
    spans = [_addresses(each) for each in args]
    return any(
        i != j and max(spans[i][0], start) < min(spans[i][1], end)
        for i in written
        for j, (start, end) in enumerate(spans)
    )


def copy_written(args: Sequence[Any], written: Sequence[int]) -> list[Any]:
    return [
        devices.like(each, each.device).copy_(each) if i in written else each for i, each in enumerate(args)
    ]


def write_back(
    results: Sequence[Any], originals: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]
) -> Any:
    """Fills the originals, and returns `results` with views of them in place of views of the copies."""
    with torch.no_grad():
        for original, copy in zip(originals, copies, strict=True):
            original.copy_(copy)

    def rebase(result: Any) -> Any:
        for original, copy in zip(originals, copies, strict=True):
            if result is copy:
                return original
            if isinstance(result, torch.Tensor) and result.untyped_storage() is copy.untyped_storage():
                offset = original.storage_offset() + result.storage_offset()
                return original.as_strided(result.shape, result.stride(), offset)
        return result

    return tuple(map(rebase, results))


def _addresses(argument: Any) -> tuple[int, int]:
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return 0, 0
    return argument.data_ptr(), argument.data_ptr() + devices.span(argument) * argument.itemsize
