"""Sparse attention in PyTorch's operators, on any device; blocks go to the CUDA kernel where that fits.

Only the tokens that a block of queries sees are gathered, a bounded number at a time. So work follows the
density, memory follows the length, and no hidden token, NaN or not, enters a product.
"""

from functools import partial

import torch
from torch import Tensor

from stretto.attention.common import gpu, modes
from stretto.attention.common.dense import Options
from stretto.attention.common.merging import combine
from stretto.attention.dense import native
from stretto.attention.sparse.tiles import PADDING, Video, slots_of

GATHERED_ELEMENTS = 1 << 22  # of keys at a time: 16 MiB in float32, and as much of values


def attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    query_blocks: Tensor,
    key_blocks: Tensor,
    scale: float,
    shared: range = range(0),
) -> Tensor:
    """For one batch item, [heads, tokens, size], and a mask of [heads, query blocks, key blocks].

    Blocks list their tokens. Every query sees the `shared` keys, which follow those in the blocks.
    """
    operands, blocks = (query, key, value), (query_blocks, key_blocks)
    plain = partial(_gather_blocks, operands, mask, blocks, scale, shared)
    return (
        gpu.attend_blocks(operands, mask, blocks, scale, shared, plain)
        if gpu.kernels_can_take(*operands)
        else plain()
    )


def _gather_blocks(
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor,
    blocks: tuple[Tensor, Tensor],
    scale: float,
    shared: range,
) -> Tensor:
    (query, key, value), (query_blocks, key_blocks) = operands, blocks
    (heads, queries, size), (groups, keys, width) = query.shape, value.shape
    count, slots = query_blocks.shape
    q, k, v = (each.flatten(0, 1) for each in (query, key, value))
    sizes = (key_blocks != PADDING).sum(1, dtype=torch.int32)
    seen = torch.cat([torch.where(each, sizes, 0).sum(1) for each in mask])
    always = torch.arange(shared.start, shared.stop, device=query.device)
    output = query.new_zeros(heads * count, slots, width)

    # Rows that see equally many keys make one batch, which needs neither padding nor a mask.
    seen, order = seen.cpu().sort()
    totals, repeats = (each.tolist() for each in seen.unique_consecutive(return_counts=True))
    for total, alike in zip(totals, order.to(query.device).split(repeats), strict=True):
        length = total + len(always)
        for rows in alike.split(max(1, GATHERED_ELEMENTS // max(1, length * size))):
            head, block = rows // count, rows % count
            tokens = key_blocks[mask[head, block].nonzero()[:, 1]]
            tokens = torch.cat(
                [tokens[tokens != PADDING].view(len(rows), total), always.expand(len(rows), -1)], 1
            )
            tokens = tokens + (head // (heads // groups) * keys)[:, None]
            # A padding slot repeats its block's first query, which is always real.
            own = query_blocks[block]
            own = torch.where(own == PADDING, own[:, :1], own) + (head * queries)[:, None]
            part, _ = native.attend(_rows(q, own), _rows(k, tokens), _rows(v, tokens), None, Options(scale))
            output.index_copy_(0, rows, part[:, 0])
    return output.view(heads, count * slots, width).index_select(1, slots_of(query_blocks))


def _rows(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.index_select(0, index.flatten()).view(len(index), 1, index.shape[1], matrix.shape[1])


def attend_tiles(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, video: Video, scale: float
) -> Tensor:
    """The video's rows of the output, for a mask that broadcasts to [batch, heads, tiles, tiles]."""
    tiles = video.tiles(query.device)
    mask = mask.expand(*query.shape[:2], len(tiles), len(tiles))
    texts = (range(video.tokens, video.tokens + length) for length in video.text_lengths)
    items = zip(query, key, value, mask, texts, strict=True)
    return torch.stack([attend_blocks(q, k, v, m, tiles, tiles, scale, text) for q, k, v, m, text in items])


def attend_chunks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, video: Video, scale: float
) -> Tensor:
    """The video's rows of the output, for a mask of [batch, heads, tokens, tiles]: each token has its own.

    Each tile attends for the tokens that chose it, and the parts are merged.
    """
    batch, heads = query.shape[:2]
    chunks = [each[each != PADDING] for each in video.tiles(query.device)]
    everyone = torch.arange(video.tokens, device=query.device)
    options, outputs = Options(scale, return_lse=True), []
    for b, length in enumerate(video.text_lengths):
        text = torch.arange(video.tokens, video.tokens + length, device=query.device)
        for head in range(heads):
            group = head // (heads // key.shape[1])
            q, k, v = (modes.widened(each) for each in (query[b, head], key[b, group], value[b, group]))
            choosers = mask[b, head].T.nonzero()[:, 1].split(mask[b, head].sum(0).tolist())
            output, lse = q.new_zeros(video.tokens, v.shape[1]), q.new_full((video.tokens,), -torch.inf)
            for rows, tokens in zip([*choosers, everyone], [*chunks, text], strict=True):
                if len(rows) and len(tokens):
                    operands = _rows(q, rows[None]), _rows(k, tokens[None]), _rows(v, tokens[None])
                    part, part_lse = native.attend(*operands, None, options)
                    assert part_lse is not None
                    output[rows], lse[rows] = combine([output[rows], part[0, 0]], [lse[rows], part_lse[0, 0]])
            outputs.append(output.to(query.dtype))
    return torch.stack(outputs).unflatten(0, (batch, heads))


def attend_text(query: Tensor, key: Tensor, value: Tensor, video: Video, scale: float) -> Tensor:
    """The text's rows of the output. Its queries see every real key."""
    parts = []
    for b, length in enumerate(video.text_lengths):
        real = slice(video.tokens + length)
        operands = query[b, None, :, video.tokens :], key[b, None, :, real], value[b, None, :, real]
        parts.append(native.attend(*operands, None, Options(scale))[0])
    return torch.cat(parts)
