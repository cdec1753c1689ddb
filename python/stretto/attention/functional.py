"""A drop-in for PyTorch's `scaled_dot_product_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stretto.attention import registry
from stretto.attention.common import checks, dense, modes
from stretto.attention.dense.flash import attend_directly
from stretto.attention.dense.native import NativeAttention

_ORDINARY = (Tensor, torch.nn.Parameter)
_native = NativeAttention()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    align: str = "top_left",
    return_lse: bool = False,
) -> Any:
    """As `torch.nn.functional.scaled_dot_product_attention`, to which goes whatever no kernel can take.

    backend: a dense backend's name; by default that of STRETTO_ATTENTION_BACKEND, or the best exact one.
    window: (left, right): a query sees that many keys before and after its own place; -1 for no bound.
    softcap: turns each scaled score x into softcap * tanh(x / softcap), before the mask is added.
    sinks: one more logit for each head, which takes weight and has no value.
    align: "top_left" puts query i at key i, and "bottom_right" the last query at the last key.
    return_lse: also gives the log of each row's sum of exponentials, in float32; -inf if it sees nothing.
    """
    extras: dict[str, Any] = {}
    if window is not None:
        extras["window"] = window
    if softcap is not None:
        extras["softcap"] = softcap
    if sinks is not None:
        extras["sinks"] = sinks
    if align != "top_left":
        extras["align"] = align
    if return_lse:
        extras["return_lse"] = True

    is_compiling = torch.compiler.is_compiling()
    is_pytorchs = is_compiling or not _are_ordinary(query, key, value, attn_mask) or dropout_p
    if is_pytorchs and backend is not None and not is_compiling and isinstance(query, Tensor):
        registry.get_backend(backend, query.device)  # a misspelt name should not wait for eval mode to show
    if is_pytorchs and not extras:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not (is_pytorchs or extras) and backend is None and registry.from_environment() is None:
        output = attend_directly(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if output is not None:
            return output
    query, key, value, attn_mask = modes.autocast(query, key, value, attn_mask)
    if is_pytorchs:
        checks.tensor("query", query)
        _native._require_support(query)
        options = dense.read_options(query, is_causal, scale, window, softcap, sinks, align, return_lse)
        options = options._replace(dropout=checks.number("dropout_p", dropout_p, 0, 1))
        return _native._attend_any_rank(query, key, value, attn_mask, enable_gqa, options)

    if attn_mask is not None:
        extras["attn_mask"] = attn_mask
    if is_causal:
        extras["is_causal"] = True
    if enable_gqa:
        extras["enable_gqa"] = True
    device_type = "cpu" if query.is_cpu else query.device.type
    attend = registry.for_call(backend, device_type, query.shape[-1], query.dtype, tuple(extras))
    return attend(query, key, value, scale=scale, **extras)


def _are_ordinary(query: Any, *others: Any) -> bool:
    """Subclasses, such as DTensor and `CausalBias`, define attention for themselves, as nested tensors do."""
    for each in (query, *others):
        if each is not None and (type(each) not in _ORDINARY or each.is_nested):
            return False
    return query is not None and query.dim() > 1 and not torch.jit.is_tracing()
