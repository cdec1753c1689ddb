"""The two functions that transformers calls."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from stretto.attention.for_transformers import arguments
from stretto.attention.for_transformers.deferred import Deferred, materialised
from stretto.attention.functional import scaled_dot_product_attention
from stretto.base.log import logger

# In transformers 5.5 these claim to take boolean masks, and then add to them or lose causality without one.
_ADD_TO_MASKS = ("doge", "glm_moe_dsa")


def mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """Boolean, or None where a flag will do; but floats for a model that may add the mask itself."""
    if config is None or _takes_boolean_masks(config.__class__):
        # Older versions of transformers pass the queries' positions.
        queries = kwargs.get("q_length", len(kwargs.get("cache_position", ())))
        if queries not in (1, kwargs.get("kv_length")):
            kwargs["allow_is_causal_skip"] = False  # a flag would not say where the queries lie
        return masking_utils.sdpa_mask(*args, config=config, **kwargs)
    return masking_utils.eager_mask(*args, config=config, **kwargs)


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _takes_boolean_masks(config_class: type) -> bool:
    """Any model may be given a registered name, even one that goes on with eager attention of its own."""
    if getattr(config_class, "model_type", None) in _ADD_TO_MASKS:
        return False
    models = [
        each for each in _descendants(PreTrainedModel) if getattr(each, "config_class", None) is config_class
    ]
    if not models:
        return False
    ours = [each for each in models if hasattr(sys.modules.get(each.__module__), "ALL_ATTENTION_FUNCTIONS")]
    if not ours:
        logger.warning(
            "%s has attention of its own, which attn_implementation does not replace", config_class.__name__
        )
    return any(
        getattr(each, flag, False) for each in ours for flag in ("_supports_sdpa", "_supports_flash_attn")
    )


@functools.cache
def _warn_of_weights() -> None:
    logger.warning('attn_implementation="stretto" gives no attention weights; "eager" does')


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, size], and gives [batch, tokens, heads, size].

    The mask already has any sliding window. Without one, a causal layer's queries are the last tokens:
    Gemma 4 drops the others for `logits_to_keep`.
    """
    if output_attentions:
        _warn_of_weights()
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:  # as for "sdpa", or else as for "eager"
        config = getattr(module, "config", None)
        is_causal = config is None or _takes_boolean_masks(config.__class__)
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    own = arguments.own_attention_for(type(module), others, has_mask=attention_mask is not None)

    if type(key) is Deferred and type(value) is Deferred and key.update is value.update and key is not value:
        update = key.update
        update.store(attention_mask)
        if own is None and not dropout and position_bias is None and key.part == 0:
            output = update.attend(query, attention_mask, is_causal, sliding_window, options)
            if output is not None:
                return output, None
    for each in (key, value):
        if type(each) is Deferred:
            each.update.check_padding_is_hidden(attention_mask)
    key, value = materialised(key), materialised(value)

    if attention_mask is not None and attention_mask.shape[-1] > key.shape[2]:
        attention_mask = attention_mask[..., : key.shape[2]]
    if is_causal and (position_bias is not None or own is not None):
        queries, keys = query.shape[2], key.shape[2]
        attention_mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
        is_causal = False
    if own is not None:
        if attention_mask is not None and attention_mask.dtype is torch.bool:
            attention_mask = torch.where(attention_mask, query.new_zeros(()), torch.finfo(query.dtype).min)
        known = {"softcap": softcap, "s_aux": s_aux, "position_bias": position_bias}
        others |= {name: each for name, each in known.items() if each is not None}
        return own(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **others)
    if position_bias is not None:
        attention_mask = _with_bias(attention_mask, position_bias)
    options |= {"enable_gqa": query.shape[1] != key.shape[1]}
    if is_causal and query.shape[2] != key.shape[2]:
        options["align"] = "bottom_right"
    output = scaled_dot_product_attention(query, key, value, attention_mask, dropout, is_causal, **options)
    return output.transpose(1, 2).contiguous(), None


def _with_bias(attention_mask: Tensor | None, bias: Tensor) -> Tensor:
    if attention_mask is None:
        return bias
    if attention_mask.dtype is torch.bool:
        return torch.where(attention_mask, bias, -torch.inf)
    return attention_mask + bias
