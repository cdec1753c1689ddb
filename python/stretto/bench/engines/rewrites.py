"""Changes to a model that keep its results, and that the compiling peers need.

OpenVINO and ONNX cannot take complex rotary tables, and Inductor cannot fuse them. A real table has a cosine
and a sine side by side in place of each complex number.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _real(table: Tensor) -> Tensor:
    return torch.view_as_real(table).flatten(1)


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    """`x` is (batch, tokens, heads, head size)."""
    cos, sin = (
        torch.stack([each, each], dim=-1).flatten(-2).unsqueeze(-2)
        for each in table.unflatten(-1, (-1, 2)).unbind(-1)
    )
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], dim=-1).flatten(3).float() * sin).to(x.dtype)


def _rotate_qwen(x: Tensor, table: Tensor, use_real: bool) -> Tensor:
    """Every Qwen-Image of the process calls this, also one whose tables are still complex."""
    return _rotate(x, _real(table) if table.is_complex() else table)


def _qwen_image(model: Any) -> None:
    tables = model.pos_embed
    tables.pos_freqs, tables.neg_freqs = _real(tables.pos_freqs), _real(tables.neg_freqs)
    tables.axes_dim = [2 * size for size in tables.axes_dim]  # it takes half this many columns for an axis
    vars(import_module(type(model).__module__))["apply_rotary_emb_qwen"] = _rotate_qwen


class _ZImageAttention:
    """Z-Image's own processor holds its rotation in a local function, which cannot be replaced."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        freqs_cis: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        query, key, value = (
            layer(hidden_states).unflatten(-1, (attn.heads, -1))
            for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        query, key = _rotate(attn.norm_q(query), freqs_cis), _rotate(attn.norm_k(key), freqs_cis)
        mask = None if attention_mask is None else attention_mask[:, None, None, :]
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        out = functional.scaled_dot_product_attention(query, key, value, mask)
        return attn.to_out[0](out.transpose(1, 2).flatten(2))


def _pad_sequence(sequences: list[Tensor], batch_first: bool, padding_value: float) -> Tensor:
    """OpenVINO has no such operator. Z-Image always puts the batch first."""
    longest = max(map(len, sequences))
    return torch.stack(
        [
            x
            if len(x) == longest
            else torch.cat([x, x.new_full((longest - len(x), *x.shape[1:]), padding_value)])
            for x in sequences
        ]
    )


def _z_image(model: Any) -> None:
    vars(import_module(type(model).__module__))["pad_sequence"] = _pad_sequence
    rope = model.rope_embedder
    tables = list(map(_real, rope.precompute_freqs_cis(rope.axes_dims, rope.axes_lens, rope.theta)))
    # ONNX gathers only by 64-bit indices.
    model.rope_embedder = lambda ids: torch.cat([each[ids[:, i].long()] for i, each in enumerate(tables)], 1)
    for layer in model.modules():
        if hasattr(layer, "processor"):
            layer.processor = _ZImageAttention()


def _qwen3(model: Any) -> None:
    """In a TorchScript trace a length is a tensor, which transformers mistakes for a list of positions."""
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def mask(**settings: Any) -> Any:
        if isinstance(length := settings.get("q_length"), Tensor):
            settings["q_length"] = int(length)
        return sdpa_mask(**settings)

    AttentionMaskInterface.register("sdpa", mask)


_REWRITES: dict[str, Callable[[Any], None]] = {
    "Qwen3Model": _qwen3,
    "QwenImageTransformer2DModel": _qwen_image,
    "ZImageTransformer2DModel": _z_image,
}


def apply(model: torch.nn.Module) -> None:
    """Changes a model that has not been called yet. Most need nothing."""
    if change := _REWRITES.get(type(model).__name__):
        change(model)
