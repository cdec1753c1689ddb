"""Sliding tile attention: each tile of a video sees a box of tiles around it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.attention.common import checks, modes
from stretto.attention.sparse import gathering, tiles
from stretto.attention.sparse.video import VideoAttention


class SlidingTileAttention(VideoAttention):
    name = "sliding_tile"

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        grid: Sequence[int],
        window: Sequence[int] | Sequence[Sequence[int]],
        tile: Sequence[int] = (6, 8, 8),
        text_lengths: Sequence[int] | Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Takes and gives [batch, heads, tokens, head size], in the model's own order of tokens.

        grid: frames, rows and columns of the video's tokens. Any further tokens are text.
        window: the box, in tiles; or one for each head. An even edge acts as the next odd one.
        text_lengths: how many text tokens of each batch item are real. Every query sees those, and no others.
        """
        query, key, value = modes.autocast(query, key, value)
        video = tiles.read_video(query, key, value, grid, tile, text_lengths)
        self._require_support(query)
        windows = [
            tuple(min(each, 2 * video.tokens) for each in box)
            for box in _read_windows(window, query.shape[1])
        ]
        scale = checks.scale(scale, query.shape[3])

        def in_pytorch() -> Tensor:
            mask = torch.stack([tiles.window_mask(video.counts, each, query.device) for each in windows])
            return gathering.attend_tiles(query, key, value, mask, video, scale)

        return self._attend(
            (query, key, value),
            video,
            scale,
            lambda kernel, shape: kernel.sliding_tile(shape, windows),
            in_pytorch,
        )


def _read_windows(window: Any, heads: int) -> list[tuple[int, ...]]:
    """One for all heads, or one for each."""
    window = window.tolist() if hasattr(window, "tolist") else window
    if not (isinstance(window, list | tuple) and window and hasattr(window[0], "__len__")):
        return [checks.whole_numbers("window", window, 3, 1)]
    if len(window) not in (1, heads):
        raise ValueError(
            f"window must be one triple, or one for each of the {heads} heads; got {len(window)}"
        )
    return [checks.whole_numbers(f"window[{i}]", each, 3, 1) for i, each in enumerate(window)]
