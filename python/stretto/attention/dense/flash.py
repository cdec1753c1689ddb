"""Exact attention in Stretto's CPU kernel, with memory linear in the length."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import modes
from stretto.attention.common.dense import Options, Result
from stretto.attention.common.kernels import maybe_capsule
from stretto.attention.common.launching import launch
from stretto.attention.dense.native import NativeAttention


class FlashAttention(NativeAttention):
    """Calls that need gradients, or that a tracer is watching, run in PyTorch."""

    name = "flash"
    device_types = ("cpu",)
    dtypes = modes.KERNEL_DTYPES
    _int8_scores: ClassVar[bool] = False

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
    ) -> Result:
        if not modes.kernels_can_take(query, key, value, mask, options.sinks):
            return super()._attend(query, key, value, mask, options)
        return self._launch((query, key, value), None, mask, options)

    def _attend_packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_starts: Sequence[int],
        key_starts: Sequence[int],
        options: Options,
    ) -> Result:
        if not modes.kernels_can_take(query, key, value, options.sinks):
            return super()._attend_packed(query, key, value, query_starts, key_starts, options)
        return self._launch((query, key, value), (query_starts, key_starts), None, options)

    def _launch(
        self,
        operands: Sequence[Tensor],
        starts: tuple[Sequence[int], Sequence[int]] | None,
        mask: Tensor | None,
        options: Options,
    ) -> Result:
        sinks = None if options.sinks is None else options.sinks.float()
        return launch(
            self,
            operands,
            options.scale,
            lambda kernel: kernel.dense(
                starts,
                maybe_capsule(mask),
                maybe_capsule(sinks),
                options.right == 0,
                (options.left, options.right),
                options.bottom_right,
                options.softcap,
                self._int8_scores,
            ),
            options.return_lse,
        )


def attend_directly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: Any, gqa: bool
) -> Tensor | None:
    """A short way for the commonest calls, which leaves most checks to the kernel. None if it is another."""
    if key is None or value is None or not query.dim() == key.dim() == value.dim() == 4:
        return None
    dtype = query.dtype
    if not (
        key.dtype is value.dtype is dtype
        and (mask is None or mask.dtype in (torch.bool, dtype))
        and (scale is None or type(scale) is float)
        and (gqa or query.size(1) == key.size(1))
        and not torch.is_autocast_enabled("cpu")
        and modes.kernels_can_take(query, key, value, mask)
    ):
        return None

    def run(kernel: _core.AttentionCall) -> None:
        kernel.dense(None, maybe_capsule(mask), None, bool(is_causal), (-1, -1), False, 0.0, False)

    try:
        return launch(FlashAttention, (query, key, value), scale, run)[0]
    except ValueError:  # the long way broadcasts, or else says what is wrong
        return None
