"""Attention to chosen tiles: by pooled scores (VSA), by the caller's mask, or token by token (VMoBA)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import checks, modes
from stretto.attention.common.dense import Options
from stretto.attention.common.kernels import maybe_capsule
from stretto.attention.common.launching import launch
from stretto.attention.dense import native
from stretto.attention.sparse import gathering, selection, tiles
from stretto.attention.sparse.video import VideoAttention
from stretto.base.calls import capsule


class VideoSparseAttention(VideoAttention):
    """Takes and gives [batch, heads, tokens, head size], in the model's own order of tokens.

    `grid` is the frames, rows and columns of the video's tokens. Any further tokens are text, of which the
    first `text_lengths[b]` are real. Every query sees those, and text queries see the whole video.
    """

    name = "video_sparse"

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        grid: Sequence[int],
        sparsity: float = 0.9,
        top_k: int | None = None,
        tile: Sequence[int] = (4, 4, 4),
        gate: Tensor | None = None,
        text_lengths: Sequence[int] | Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """VSA: a tile sees the `top_k` tiles, or else the 1 - `sparsity` of them, whose means score best.

        gate: weighs the attention between the tiles' means, which is added. It broadcasts to the output,
            or to the video's rows of it. None adds nothing.
        """
        query, key, value, gate = modes.autocast(query, key, value, gate)
        video = tiles.read_video(query, key, value, grid, tile, text_lengths)
        self._require_support(query)
        count = math.prod(video.counts)
        kept = math.ceil((1 - checks.number("sparsity", sparsity, 0, 1)) * count)
        top_k = min(max(kept, 1) if top_k is None else checks.whole_number("top_k", top_k, 1), count)
        scale = checks.scale(scale, query.shape[3])
        gate = _read_gate(gate, query, value, video)

        def in_pytorch() -> Tensor:
            mask, coarse = selection.top_tiles(
                query, key, None if gate is None else value, video, top_k, scale
            )
            rows = gathering.attend_tiles(query, key, value, mask, video, scale)
            if gate is None or coarse is None:
                return rows
            return torch.addcmul(modes.widened(rows), coarse, gate[:, :, : video.tokens]).to(query.dtype)

        return self._attend(
            (query, key, value),
            video,
            scale,
            lambda kernel, shape: kernel.video_sparse(shape, top_k, maybe_capsule(gate)),
            in_pytorch,
            gate,
        )

    def masked(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        block_mask: Tensor,
        *,
        block_size: int | Sequence[int] | None = None,
        grid: Sequence[int] | None = None,
        tile: Sequence[int] = (4, 4, 4),
        text_lengths: Sequence[int] | Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Attends where `block_mask`, which broadcasts to [batch, heads, query blocks, key blocks], is True.

        With `grid`, the blocks are its tiles, row-major. With `block_size`, one number or one each for
        queries and keys, they are runs of tokens; the last may be short. A query that sees nothing gives 0.
        """
        if (block_size is None) == (grid is None):
            raise ValueError("masked attention needs one of block_size and grid; got both or neither")
        query, key, value = modes.autocast(query, key, value)
        if grid is None:
            if text_lengths is not None:
                raise ValueError("text_lengths needs a grid, which says where the text begins")
            return self._masked_runs(query, key, value, block_mask, block_size, scale)
        video = tiles.read_video(query, key, value, grid, tile, text_lengths)
        self._require_support(query)
        count = math.prod(video.counts)
        mask, scale = _read_mask(block_mask, query, count, count), checks.scale(scale, query.shape[3])
        return self._attend(
            (query, key, value),
            video,
            scale,
            lambda kernel, shape: kernel.tile_masked(shape, capsule(mask)),
            lambda: gathering.attend_tiles(query, key, value, mask, video, scale),
            mask,
        )

    def mixture(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        grid: Sequence[int],
        chunk: int | Sequence[int],
        top_k: int | None = None,
        threshold: float = 0.25,
        threshold_type: str = "query_head",
        text_lengths: Sequence[int] | Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """VMoBA: each token sees its own chunk, and those whose mean keys score highest for it.

        chunk: a number of whole frames; or rows and columns, through all frames; or frames, rows and columns.
        top_k: how many chunks a token sees, on average over its group. None selects by `threshold`: the share
            of the group's normalised scores to keep.
        threshold_type: the group that competes: "query_head", "head_global", "overall" or "block".
        """
        query, key, value = modes.autocast(query, key, value)
        video = tiles.read_video(query, key, value, grid, _read_chunk(chunk, grid), text_lengths, "chunk")
        self._require_support(query)
        types = [each for each in selection.GROUPS if top_k is None or each != "block"]
        if threshold_type not in types:
            mode = "" if top_k is None else " with top_k"
            raise ValueError(
                f"threshold_type must be one of {', '.join(types)}{mode}; got {threshold_type!r}"
            )
        if top_k is not None:
            top_k = min(checks.whole_number("top_k", top_k, 1), math.prod(video.counts))
        threshold, scale = checks.number("threshold", threshold, 0, 1), checks.scale(scale, query.shape[3])
        group = _core.MixtureGroup[threshold_type]

        def in_pytorch() -> Tensor:
            mask = selection.chosen_chunks(query, key, video, top_k, threshold, threshold_type)
            return gathering.attend_chunks(query, key, value, mask, video, scale)

        return self._attend(
            (query, key, value),
            video,
            scale,
            lambda kernel, shape: kernel.mixture(shape, group, top_k, threshold),
            in_pytorch,
        )

    def _masked_runs(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        block_mask: Tensor,
        block_size: Any,
        scale: float | None,
    ) -> Tensor:
        checks.operands(query, key, value, checks.HEADS_FIRST)
        self._require_support(query)
        pair = block_size if isinstance(block_size, list | tuple) else (block_size, block_size)
        rows, columns = checks.whole_numbers("block_size", pair, 2, 1)
        queries, keys = query.shape[2], key.shape[2]
        mask = _read_mask(block_mask, query, -(-queries // rows), -(-keys // columns))
        scale = checks.scale(scale, query.shape[3])
        if modes.kernels_can_take(query, key, value, mask):
            size = min(rows, queries), min(columns, keys)
            return launch(
                self, (query, key, value), scale, lambda kernel: kernel.block_masked(size, capsule(mask))
            )[0]
        if 0 in mask.shape:
            return native.attend(query, key, value, None, Options(scale))[0]
        blocks = tiles.runs(queries, rows, query.device), tiles.runs(keys, columns, query.device)
        items = zip(query, key, value, mask, strict=True)
        return torch.stack([gathering.attend_blocks(q, k, v, m, *blocks, scale) for q, k, v, m in items])


def _read_gate(gate: Tensor | None, query: Tensor, value: Tensor, video: tiles.Video) -> Tensor | None:
    if gate is None:
        return None
    checks.tensor("gate", gate)
    checks.like_query("gate", gate, query)
    if gate.dim() > 1 and 1 < gate.shape[-2] == video.tokens < query.shape[2]:
        gate = torch.nn.functional.pad(gate, (0, 0, 0, query.shape[2] - video.tokens))
    shape = (*query.shape[:3], value.shape[3])
    checks.broadcasts("gate", gate, shape, ", ".join(checks.HEADS_FIRST))
    return gate.expand(shape)


def _read_mask(mask: Tensor, query: Tensor, rows: int, columns: int) -> Tensor:
    checks.tensor("block_mask", mask)
    if mask.dtype is not torch.bool:
        raise TypeError(f"block_mask must be of bool; got {mask.dtype}")
    shape = (*query.shape[:2], rows, columns)
    checks.broadcasts("block_mask", mask, shape, "batch, heads, query blocks, key blocks")
    return mask.to(query.device).expand(shape)


def _read_chunk(chunk: Any, grid: Any) -> tuple[int, ...]:
    frames, rows, columns = checks.whole_numbers("grid", grid, 3, 1)
    sizes = checks.whole_numbers("chunk", chunk if hasattr(chunk, "__len__") else [chunk], None, 1)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"chunk must be 1, 2 or 3 whole numbers; got {len(sizes)}")
    return {1: (*sizes, rows, columns), 2: (frames, *sizes), 3: sizes}[len(sizes)]
