"""The C++ attention kernels, on plain CPU tensors. They check shapes and values, and give no gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from stretto import _core
from stretto.base.calls import capsule, execution


class Call(NamedTuple):
    """Run one method of `kernel`, which fills `output` and `lse`."""

    kernel: _core.AttentionCall
    output: Tensor
    lse: Tensor | None


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    precision: str = "exact",
) -> Call:
    """For [batch, heads, tokens, size], or packed [tokens, heads, size].

    The output's heads lie side by side for each token if the query's do, as PyTorch's would.
    """
    rows, width = query.shape[:-1], value.size(-1)
    if len(rows) == 3 and not query.is_contiguous():
        _, heads, tokens = rows
        output = query.new_empty_strided((*rows, width), (tokens * heads * width, width, heads * width, 1))
    else:
        output = query.new_empty((*rows, width))
    capsules = [capsule(query), capsule(key), capsule(value), to_dlpack(output)]
    lse = None
    if return_lse:
        lse = query.new_empty(rows[::-1] if len(rows) == 2 else rows, dtype=torch.float32)
        capsules.append(to_dlpack(lse))
    return Call(_core.AttentionCall(capsules, scale, precision, execution()), output, lse)


def maybe_capsule(tensor: Tensor | None) -> Any:
    return None if tensor is None else capsule(tensor)


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Outputs of [..., size], with float32 lses of [...]."""
    whole = outputs[0].new_empty(outputs[0].shape), lses[0].new_empty(lses[0].shape)
    pairs = [*zip(outputs, lses, strict=True), whole]
    _core.merge_attention([capsule(each) for pair in pairs for each in pair], execution())
    return whole
