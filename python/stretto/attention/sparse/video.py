"""What the backends for a video's grid share."""

from collections.abc import Callable

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import modes
from stretto.attention.common.backend import Attention
from stretto.attention.common.dense import Options
from stretto.attention.common.launching import launch
from stretto.attention.dense import native
from stretto.attention.sparse import gathering
from stretto.attention.sparse.tiles import Video


class VideoAttention(Attention):
    """Runs in the CPU's kernels, and through `gathering` on other devices or for gradients."""

    lossy = True
    needs_grid = True
    features = frozenset({"gqa", "text"})

    def _attend(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        video: Video,
        scale: float,
        in_kernel: Callable[[_core.AttentionCall, _core.AttentionVideo], object],
        in_pytorch: Callable[[], Tensor],
        *others: Tensor | None,
    ) -> Tensor:
        """`in_pytorch` gives the video's rows. `others` are the further tensors that both forms read."""
        if modes.kernels_can_take(*operands, *others):
            described = _core.AttentionVideo(*video)
            return launch(self, operands, scale, lambda kernel: in_kernel(kernel, described))[0]
        if 0 in operands[0].shape[:2]:
            return native.attend(*operands, None, Options(scale))[0]
        if operands[0].shape[2] == video.tokens:
            return in_pytorch()
        return torch.cat([in_pytorch(), gathering.attend_text(*operands, video, scale)], 2)
