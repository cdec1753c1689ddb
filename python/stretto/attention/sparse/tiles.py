"""A video's tokens, and their division into tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stretto.attention.common import checks

PADDING = -1


class Video(NamedTuple):
    """The tokens of `grid` come first, row-major, then the text's."""

    grid: tuple[int, ...]
    tile: tuple[int, ...]  # no larger than the grid
    text_lengths: tuple[int, ...]  # how many text tokens of each batch item are keys

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def counts(self) -> tuple[int, ...]:
        """Of tiles, along each axis."""
        return tuple(-(-size // edge) for size, edge in zip(self.grid, self.tile, strict=True))

    def tiles(self, device: torch.device) -> Tensor:
        """[tiles, slots]: the tokens of each tile, with PADDING where it overhangs the grid."""
        (nt, ny, nx), (a, b, c), (t, y, x) = self.counts, self.tile, self.grid
        tokens = torch.arange(self.tokens, device=device).view(self.grid)
        tokens = functional.pad(tokens, (0, nx * c - x, 0, ny * b - y, 0, nt * a - t), value=PADDING)
        return tokens.view(nt, a, ny, b, nx, c).permute(0, 2, 4, 1, 3, 5).reshape(-1, a * b * c)


def read_video(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: Any,
    tile: Any,
    text_lengths: Any,
    tile_name: str = "tile",
) -> Video:
    checks.operands(query, key, value, checks.HEADS_FIRST)
    grid, tile = checks.whole_numbers("grid", grid, 3, 1), checks.whole_numbers(tile_name, tile, 3, 1)
    batch, _, tokens, _ = query.shape
    if key.shape[2] != tokens:
        raise ValueError(f"key must have query's {tokens} tokens; got shape {list(key.shape)}")
    text = tokens - math.prod(grid)
    if text < 0:
        raise ValueError(f"grid must have at most query's {tokens} tokens; got {grid}, of {math.prod(grid)}")
    lengths = (text,) * batch
    if text_lengths is not None:
        lengths = checks.whole_numbers("text_lengths", text_lengths, batch, 0)
        if max(lengths, default=0) > text:
            raise ValueError(f"text_lengths must be at most the {text} tokens after the grid; got {lengths}")
    return Video(grid, tuple(map(min, tile, grid)), lengths)


def runs(tokens: int, size: int, device: torch.device) -> Tensor:
    """[runs, slots]: consecutive tokens, in the form of `Video.tiles`."""
    size = max(min(size, tokens), 1)
    return functional.pad(torch.arange(tokens, device=device), (0, -tokens % size), value=PADDING).view(
        -1, size
    )


def slots_of(tiles: Tensor) -> Tensor:
    """[tokens]: the place of each token in the flattened `tiles`."""
    slots = (tiles.flatten() != PADDING).nonzero()[:, 0]
    return torch.empty_like(slots).index_copy_(0, tiles.flatten()[slots], slots)


def pooled(tensor: Tensor, video: Video, dtype: torch.dtype) -> Tensor:
    """[..., tiles, head size]: the mean of each tile's real tokens, summed in `dtype`."""
    (nt, ny, nx), (a, b, c), (t, y, x) = video.counts, video.tile, video.grid
    *leading, _, size = tensor.shape
    cube = tensor[..., : video.tokens, :].reshape(math.prod(leading), t, y, x, size)
    cube = functional.pad(cube, (0, 0, 0, nx * c - x, 0, ny * b - y, 0, nt * a - t))
    sums = cube.reshape(len(cube), nt, a, ny, b, nx, c, size).sum((2, 4, 6), dtype=dtype)
    sizes = (video.tiles(tensor.device) != PADDING).sum(1, keepdim=True)
    return sums.reshape(*leading, nt * ny * nx, size) / sizes


def window_mask(counts: Sequence[int], window: Sequence[int], device: torch.device) -> Tensor:
    """[tiles, tiles]. At a border the window slides inward, and keeps its size."""
    mask = torch.ones(1, 1, dtype=torch.bool, device=device)
    for count, width in zip(counts, window, strict=True):
        reach, tiles = min(width // 2, count), torch.arange(count, device=device)
        centres = tiles.clamp(min=reach).clamp(max=count - 1 - reach)
        near = (
            (tiles - centres[:, None]).abs() <= reach if 2 * reach < count else tiles.expand(count, -1) >= 0
        )
        mask = (mask[:, None, :, None] & near[None, :, None, :]).reshape(len(mask) * count, -1)
    return mask
