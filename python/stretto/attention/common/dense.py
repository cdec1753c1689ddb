"""The arguments that the dense backends share, checked and brought to four dimensions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.attention.common import checks, modes
from stretto.attention.common.backend import DENSE_FEATURES, Attention

UNBOUNDED = -1


class Options(NamedTuple):
    """Query i sits at key p = i, or i + keys - queries if `bottom_right`. It sees p - left to p + right."""

    scale: float
    left: int = UNBOUNDED
    right: int = UNBOUNDED  # 0 when causal
    bottom_right: bool = False
    softcap: float = 0.0  # 0 for none
    sinks: Tensor | None = None
    return_lse: bool = False
    dropout: float = 0.0


Result = tuple[Tensor, Tensor | None]  # the output, and the lse if it was asked for


class DenseAttention(Attention):
    """A subclass defines `_attend` and `_attend_packed`, whose arguments are known to be sound."""

    features = DENSE_FEATURES

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        align: str = "top_left",
        return_lse: bool = False,
    ) -> Any:
        """As `stretto.attention.scaled_dot_product_attention`, without dropout."""
        checks.tensor("query", query)
        query, key, value, attn_mask = modes.autocast(query, key, value, attn_mask)
        self._require_support(query)
        options = read_options(query, is_causal, scale, window, softcap, sinks, align, return_lse)
        return self._attend_any_rank(query, key, value, attn_mask, enable_gqa, options)

    def packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_starts: Tensor | Sequence[int],
        key_starts: Tensor | Sequence[int],
        *,
        is_causal: bool = False,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Attends within sequences that lie end to end, in tensors of [tokens, heads, head size].

        Sequence b has the queries from query_starts[b] to query_starts[b + 1], and likewise for keys. Its
        last query sits at its last key. The lse is [heads, tokens].
        """
        query, key, value = modes.autocast(query, key, value)
        checks.operands(query, key, value, checks.PACKED)
        self._require_support(query)
        queries = checks.starts("query_starts", query_starts, query.shape[0])
        keys = checks.starts("key_starts", key_starts, key.shape[0])
        if len(keys) != len(queries):
            raise ValueError(f"key_starts must have query_starts' {len(queries)} entries; got {len(keys)}")
        options = read_options(query, is_causal, scale, window, softcap, sinks, "bottom_right", return_lse)
        check_sinks(sinks, query, query.shape[1])
        output, lse = self._attend_packed(query, key, value, queries, keys, options)
        return (output, lse) if return_lse else output

    def _attend_any_rank(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool, options: Options
    ) -> Any:
        rows, operands = _four_dimensional(query, key, value, mask, gqa)
        check_sinks(options.sinks, query, operands[0].shape[1])
        output, lse = self._attend(*operands, options)
        if len(rows) != 3:
            output = output.reshape(*rows, output.shape[-1])
            lse = None if lse is None else lse.reshape(rows)
        return (output, lse) if options.return_lse else output

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
    ) -> Result:
        """All have four dimensions. Key heads divide query heads, and the mask broadcasts."""
        raise NotImplementedError

    def _attend_packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_starts: Sequence[int],
        key_starts: Sequence[int],
        options: Options,
    ) -> Result:
        raise NotImplementedError


def read_options(
    query: Tensor,
    is_causal: bool,
    scale: float | None,
    window: Sequence[int] | None,
    softcap: float | None,
    sinks: Tensor | None,
    align: str,
    return_lse: bool,
) -> Options:
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right'; got {align!r}")
    left = right = UNBOUNDED
    if window is not None:
        # No sequence is that long, and sums with it stay within the 32 bits of any vendor's kernel.
        bounds = checks.whole_numbers("window", window, 2, UNBOUNDED)
        left, right = (each if each < 2**30 else UNBOUNDED for each in bounds)
    return Options(
        checks.scale(scale, query.shape[-1]),
        left,
        0 if is_causal else right,
        align == "bottom_right",
        0.0 if softcap is None else checks.number("softcap", softcap, 0),
        sinks,
        bool(return_lse),
    )


def check_sinks(sinks: Tensor | None, query: Tensor, heads: int) -> None:
    if sinks is None:
        return
    checks.tensor("sinks", sinks)
    if sinks.shape != (heads,) or not sinks.is_floating_point() or sinks.device != query.device:
        raise ValueError(
            f"sinks must be a float for each of the {heads} heads, on {query.device}; "
            f"got {sinks.dtype} of shape {list(sinks.shape)} on {sinks.device}"
        )


def _four_dimensional(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool
) -> tuple[tuple[int, ...], tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Gives the output's shape without its last dimension, and operands that are broadcast as PyTorch's."""
    for name, each in (("key", key), ("value", value)):
        checks.tensor(name, each)
        checks.like_query(name, each, query)
        if each.dim() < 2:
            raise ValueError(f"{name} must have at least 2 dimensions; got shape {list(each.shape)}")
    q, k, v = query.shape, key.shape, value.shape
    if k[-1] != q[-1]:
        raise ValueError(f"key must have query's head size, {q[-1]}; got shape {list(k)}")
    if v[-2] != k[-2]:
        raise ValueError(f"value must have key's {k[-2]} tokens; got shape {list(v)}")
    if len(q) == 4 and q[:2] == k[:-2] == v[:-2]:
        rows = tuple(q[:3])
    else:
        rows, query, key, value = _broadcast(query, key, value, gqa)
    if mask is not None:
        checks.tensor("attn_mask", mask)
        if mask.dtype not in (torch.bool, torch.float32, query.dtype) or mask.device != query.device:
            raise ValueError(
                f"attn_mask must be of bool, float32 or query's dtype, on {query.device}; "
                f"got {mask.dtype} on {mask.device}"
            )
        checks.broadcasts("attn_mask", mask, (*rows, k[-2]), "..., queries, keys")
        if mask.dim() < 4:
            mask = mask[(None,) * (4 - mask.dim())]
        if len(rows) > 3:
            tail = mask.shape[-3:]
            mask = mask.expand(*rows[:-2], *tail).reshape(query.shape[0], *tail)
    return rows, (query, key, value, mask)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    rank = max(query.dim(), key.dim(), value.dim())
    shapes = [(1,) * (max(rank, 4) - each.dim()) + tuple(each.shape) for each in (query, key, value)]
    leading = []
    for axis, sizes in enumerate(zip(*(shape[:-2] for shape in shapes), strict=True)):
        size = next((each for each in sizes if each != 1), 1)
        grouped = gqa and axis == len(shapes[0]) - 3 and all(each and sizes[0] % each == 0 for each in sizes)
        if not grouped and any(each not in (1, size) for each in sizes):
            raise ValueError(
                "key and value must broadcast with query, or have heads that divide its own with enable_gqa; "
                f"got shapes {list(key.shape)} and {list(value.shape)} for {list(query.shape)}"
            )
        leading.append(size)
    *batch, heads = leading
    groups = math.lcm(shapes[1][-3], shapes[2][-3])

    def expanded(tensor: Tensor, count: int) -> Tensor:
        if tensor.dim() > 2 and tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], -3)
        tail = (count, *tensor.shape[-2:])
        return tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail)

    rows = (*leading, query.shape[-2])[1 - rank :]
    return rows, expanded(query, heads), expanded(key, groups), expanded(value, groups)
