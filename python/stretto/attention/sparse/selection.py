"""Which tiles video_sparse attends to, chosen in PyTorch's operators. Ties go to the lower index."""

import torch
from torch import Tensor

from stretto.attention.common import modes
from stretto.attention.sparse.tiles import Video, pooled, slots_of

# The axes of [batch, heads, tokens, chunks] whose entries compete as one group.
GROUPS = {"query_head": (3,), "head_global": (0, 2, 3), "overall": (0, 1, 2, 3), "block": (1, 2)}
_EPSILON = 1e-6  # of VMoBA's definition


def _best(scores: Tensor, count: int) -> Tensor:
    """Marks the largest of each row."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order[..., :count], True)


def _means(tensor: Tensor, video: Video, heads: int) -> Tensor:
    means = pooled(tensor, video, torch.promote_types(tensor.dtype, torch.float32))
    return means.repeat_interleave(heads // tensor.shape[1], 1)


def top_tiles(
    query: Tensor, key: Tensor, value: Tensor | None, video: Video, top_k: int, scale: float
) -> tuple[Tensor, Tensor | None]:
    """VSA's mask, [batch, heads, tiles, tiles], and with `value` its coarse output for each video token."""
    heads = query.shape[1]

    def means(tensor: Tensor) -> Tensor:
        return modes.widened(_means(tensor, video, heads).to(tensor.dtype))

    q, k, v = means(query), means(key), None if value is None else means(value)
    masks, coarse = [], []
    with modes.without_autocast(query):
        for head in range(heads):  # one at a time, since the scores grow with the square of the length
            scores = q[:, head] @ k[:, head].mT
            masks.append(_best(scores.detach(), top_k))
            if v is not None:
                coarse.append((scores * scale).softmax(-1) @ v[:, head])
    if v is None:
        return torch.stack(masks, 1), None
    tiles = video.tiles(query.device)
    return torch.stack(masks, 1), torch.stack(coarse, 1).index_select(2, slots_of(tiles) // tiles.shape[1])


def chosen_chunks(
    query: Tensor, key: Tensor, video: Video, top_k: int | None, threshold: float, threshold_type: str
) -> Tensor:
    """VMoBA's mask, [batch, heads, video tokens, chunks]: by `top_k`, or without one by `threshold`."""
    tiles = video.tiles(query.device)
    with torch.no_grad(), modes.without_autocast(query):
        scores = modes.widened(query[:, :, : video.tokens]) @ _means(key, video, query.shape[1]).mT
    own = (slots_of(tiles) // tiles.shape[1])[:, None] == torch.arange(len(tiles), device=query.device)
    axes = GROUPS[threshold_type]
    last = tuple(range(-len(axes), 0))
    scores, own = scores.movedim(axes, last), own.expand_as(scores).movedim(axes, last)
    shape, scores, own = scores.shape, scores.flatten(last[0]), own.flatten(last[0])
    if top_k is None:
        chosen = _up_to_threshold(scores, own, threshold)
    else:
        chosen = _best(scores.masked_fill(own, torch.inf), scores.shape[-1] // len(tiles) * top_k)
    return (chosen | own).view(shape).movedim(last, axes)


def _up_to_threshold(scores: Tensor, own: Tensor, threshold: float) -> Tensor:
    """The best foreign entry of each row, and more until those and its own hold that share of the row."""
    least, most = scores.amin(-1, keepdim=True), scores.amax(-1, keepdim=True)
    shares = (scores - least) / (most - least).masked_fill(most - least <= _EPSILON, 1)
    total = shares.sum(-1, keepdim=True) + _EPSILON
    needed = threshold * total - (shares * own).sum(-1, keepdim=True)
    ranked, order = shares.masked_fill(own, -1).sort(dim=-1, descending=True, stable=True)
    short = ranked[..., :-1].clamp(min=0).cumsum(-1) < needed
    return torch.zeros_like(own).scatter_(-1, order, torch.cat([torch.ones_like(own[..., :1]), short], -1))
