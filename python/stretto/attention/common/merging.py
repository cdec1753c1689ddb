"""Joins attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto.attention.common import checks, kernels, modes


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and lse of the same queries over all the keys, from those over each part.

    Outputs are [..., tokens, head size] with lses of [..., tokens]. Those of `packed` have their tokens
    first, so pass `lse.T`. A part whose lse is -inf adds nothing, whatever its output holds. Give sinks to
    one part only.
    """
    outputs, lses = list(outputs), list(lses)
    if not outputs or len(outputs) != len(lses):
        raise ValueError(f"outputs and lses must be as many, 1 or more; got {len(outputs)} and {len(lses)}")
    first = outputs[0]
    for i, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        checks.tensor(f"outputs[{i}]", output)
        checks.tensor(f"lses[{i}]", lse)
        for name, each, shape in (("outputs", output, first.shape), ("lses", lse, first.shape[:-1])):
            if each.shape != shape or each.device != first.device or not each.is_floating_point():
                raise ValueError(
                    f"{name}[{i}] must be floats of shape {list(shape)} on {first.device}; "
                    f"got {each.dtype} of shape {list(each.shape)} on {each.device}"
                )
    is_alike = all(each.dtype is first.dtype for each in outputs) and first.dtype in modes.KERNEL_DTYPES
    if is_alike and first.dim() and first.numel() and modes.are_plain([*outputs, *lses]):
        return kernels.merge(outputs, [each.float() for each in lses])
    output, lse = combine(outputs, lses)
    return output.to(first.dtype), lse


def combine(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`merge` without its checks, and without converting the output's type."""
    logs = torch.stack([modes.widened(each) for each in lses])[..., None]
    peak = logs.detach().amax(0)
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0)
    weights = (logs - peak).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    parts = (
        output.masked_fill(log == -torch.inf, 0) * share
        for output, log, share in zip(outputs, logs, weights / total, strict=True)
    )
    return sum(parts, next(parts)), (total.log() + peak).masked_fill(empty, -torch.inf)[..., 0]
