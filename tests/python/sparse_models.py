"""What a video model gives with sparse attention, by the definitions: a mask of tokens, in float64."""

import itertools
import math
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from stretto.loading import seeded


def tile_coordinates(grid, tile):
    """[tokens, 3]."""
    return torch.tensor(list(itertools.product(*map(range, grid)))) // torch.tensor(tile)


def _membership(grid, tile):
    """[tokens, tiles], with the tiles row-major."""
    return functional.one_hot(tile_coordinates(grid, tile).unique(dim=0, return_inverse=True)[1]).double()


def _means(tensor, members):
    return members.T @ tensor / members.sum(0)[:, None]


def _best(scores, count):
    """A mask of each row's highest scores. Each CPU's rounding would settle a near tie in its own way."""
    top = scores.topk(min(count + 1, scores.shape[-1])).values
    if count < scores.shape[-1]:
        margin = (top[..., -2] - top[..., -1]).min() / scores[scores.isfinite()].std()
        assert margin > 3e-6, "these scores nearly tie: choose another seed"
    return scores >= top[..., count - 1 : count]


def sliding_tile(tile, windows):
    """A rule takes the video's queries, keys and values, and gives a mask and what the gate weighs."""

    def rule(grid, query, key, value):
        at = tile_coordinates(grid, tile)
        masks = []
        for window in windows:
            reach, last = torch.tensor(window) // 2, at.max(0).values
            centres = torch.minimum(torch.maximum(at, reach), last - reach)
            near = ((at[None] - centres[:, None]).abs() <= reach) | (2 * reach >= last)
            masks.append(near.all(-1))
        return torch.stack(masks), None

    return rule


def top_tiles(tile, sparsity):
    def rule(grid, query, key, value):
        members = _membership(grid, tile)
        scores = _means(query, members) @ _means(key, members).mT / math.sqrt(query.shape[-1])
        kept = math.ceil((1 - sparsity) * members.shape[1])
        chosen = _best(scores, kept)
        return members @ chosen.double() @ members.T > 0, members @ scores.softmax(-1) @ _means(
            value, members
        )

    return rule


def mixture(chunk, top_k):
    """`chunk` has all three edges."""

    def rule(grid, query, key, value):
        members = _membership(grid, chunk)
        scores = (query @ _means(key, members).mT).masked_fill(members > 0, math.inf)
        return _best(scores, top_k).double() @ members.T > 0, None

    return rule


def self_attentions(model):
    """Each with its block, in order."""
    lists = ("blocks", "vace_blocks", "transformer_blocks", "single_transformer_blocks")
    blocks = [block for name in lists for block in getattr(model, name, ())]
    return [(block, block.attn1 if hasattr(block, "attn1") else block.attn) for block in blocks]


def add_gates(model, in_block=True):
    for index, (block, attention) in enumerate(self_attentions(model)):
        width = attention.to_q.in_features
        (block if in_block else attention).to_gate_compress = seeded.seed_weights(
            nn.Linear(width, width), index
        )
    return model.eval()


@contextmanager
def following(models, grid, rule_for):
    """Gives eager models the rule that `rule_for(layer)` returns, or dense attention for None."""
    dense, pending, hooks = functional.scaled_dot_product_attention, [], []

    def attend(query, key, value, attn_mask=None, **rest):
        rule, gate, text_first = pending.pop() if pending else (None, None, False)
        if rule is None:
            return dense(query, key, value, attn_mask, **rest)
        q, k, v = (each.double() for each in (query, key, value))
        tokens, count = q.shape[2], math.prod(grid)
        video = slice(tokens - count, None) if text_first else slice(count)
        mask = torch.ones(*q.shape[:3], tokens, dtype=torch.bool)
        mask[..., video, video], coarse = rule(grid, q[:, :, video], k[:, :, video], v[:, :, video])
        mask = mask if attn_mask is None else mask & attn_mask
        output = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~mask, -math.inf).softmax(-1) @ v
        if gate is not None and coarse is not None:
            output[:, :, video] += gate.unflatten(2, (q.shape[1], -1)).transpose(1, 2) * coarse
        return output.to(query.dtype)

    for model in models:
        for layer, (block, attention) in enumerate(self_attentions(model)):

            def announce(attention, args, kwargs, layer=layer, block=block):
                gate = getattr(block, "to_gate_compress", getattr(attention, "to_gate_compress", None))
                states = args[0] if args else kwargs["hidden_states"]
                pending.append((rule_for(layer), gate and gate(states), "CogVideoX" in type(block).__name__))

            hooks.append(attention.register_forward_pre_hook(announce, with_kwargs=True))
    try:
        with mock.patch.object(functional, "scaled_dot_product_attention", attend):
            yield
    finally:
        for hook in hooks:
            hook.remove()
