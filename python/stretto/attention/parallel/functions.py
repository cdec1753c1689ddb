"""Sequence-parallel attention as functions of tensors, for models that are not compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from stretto.attention import registry
from stretto.attention.common import checks, modes
from stretto.attention.functional import scaled_dot_product_attention
from stretto.attention.parallel import agreement, ring, ulysses
from stretto.attention.parallel.ranks import Ranks, length, shares, spans

_LONGEST_PROBLEM = 1000


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: Any = None,
    backend: str | None = None,
    **options: Any,
) -> Tensor:
    """Attention over a sequence of which each rank holds a run of tokens, in the order of the ranks.

    Takes and gives [batch, heads, this rank's tokens, head size]. Each rank attends to the whole sequence for
    its share of the heads, so any backend but `block` will do.

    Args:
        group: a process group; by default, all ranks.
        options: the backend's, for the whole sequence and all heads, and the same on every rank. Only
            `gate` is like `query`.
    """
    ranks = _ranks(group)
    query, key, value, gate = modes.autocast(query, key, value, options.pop("gate", None))

    def check() -> None:
        if options.get("return_lse"):
            raise ValueError("return_lse needs ring_attention")
        if gate is not None and getattr(gate, "shape", None) != (*query.shape[:3], value.shape[3]):
            raise ValueError(
                f"gate must be a tensor of the output's shape; got {getattr(gate, 'shape', gate)}"
            )
        heads = query.shape[1]
        counts = {"sinks": len(options["sinks"])} if options.get("sinks") is not None else {}
        if ulysses.has_window_per_head(options):
            counts["window"] = len(options["window"])
        if (mask := options.get("attn_mask")) is not None and mask.dim() > 2 and mask.shape[-3] != 1:
            counts["attn_mask"] = mask.shape[-3]
        for name, count in counts.items():
            if count != heads:
                raise ValueError(f"{name} must have an entry for each of the {heads} heads; got {count}")

    settings = {"backend": backend, "a gate": gate is not None, **options}
    queries, keys = _agree(ranks, query, key, value, settings, check, gate)
    heads, groups = query.shape[1], key.shape[1]
    if groups % ranks.size and groups != heads:  # or a rank's heads would end within a group
        key, value = (each.repeat_interleave(heads // groups, 1) for each in (key, value))
    query, *gates = ulysses.to_heads(ranks, [query] if gate is None else [query, gate], queries)
    key, value = ulysses.to_heads(ranks, [key, value], keys)

    def attend() -> Tensor:
        own = shares(heads, ranks.size)[ranks.rank]
        if not length(own):
            return value.new_empty((*query.shape[:3], value.shape[3]))
        chosen = ulysses.options_for_heads(options, own)
        chosen.update(zip(["gate"], gates, strict=False))
        kind = registry.find(str(backend).lower(), query.device.type) if backend else None
        if isinstance(kind, type) and kind.needs_grid:
            return registry.get_backend(kind.name, query.device)(query, key, value, **chosen)  # type: ignore[no-any-return]
        chosen["attn_mask"] = ulysses.mask_for_heads(chosen.get("attn_mask"), own)
        chosen["enable_gqa"] = query.shape[1] != key.shape[1]
        return scaled_dot_product_attention(query, key, value, backend=backend, **chosen)  # type: ignore[no-any-return]

    # A rank without heads would not see that an option is bad, and would wait for the others.
    output, _ = _together(ranks, query.device, attend)
    return ulysses.to_tokens(ranks, output, [[span] for span in queries], heads)


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    group: Any = None,
    backend: str | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Dense attention over a sequence of which each rank holds a run of tokens, in the order of the ranks.

    Takes and gives [batch, heads, this rank's tokens, head size]. Keys and values, which may have fewer
    heads, pass from rank to rank while each computes, so none holds more than two others' at a time.

    Args:
        attn_mask: for the whole sequence, and the same on every rank.
        group: a process group; by default, all ranks.
    """
    ranks = _ranks(group)
    query, key, value, attn_mask = modes.autocast(query, key, value, attn_mask)
    options: dict[str, Any] = {"backend": backend, "scale": scale, "softcap": softcap}

    def attend(rows: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Any:
        grouped = rows.shape[1] != keys.shape[1]
        return scaled_dot_product_attention(
            rows, keys, values, mask, is_causal=causal, enable_gqa=grouped, return_lse=True, **options
        )

    def check() -> None:
        if is_causal and query.shape[2] != key.shape[2]:
            raise ValueError(
                f"with is_causal, key must have query's {query.shape[2]} tokens; got {key.shape[2]}"
            )
        if attn_mask is not None:
            checks.tensor("attn_mask", attn_mask)
        # On a single token, so that bad options show before any rank waits for another.
        token = (each.new_zeros((*each.shape[:2], 1, each.shape[3])) for each in (query, key, value))
        attend(*token, None if attn_mask is None else attn_mask.new_ones(1, 1), is_causal)  # type: ignore[call-arg, misc]

    settings = {"attn_mask": attn_mask, "is_causal": is_causal, **options}
    queries, keys = _agree(ranks, query, key, value, settings, check, attn_mask)
    if attn_mask is not None:
        whole = (*query.shape[:2], queries[-1].stop, keys[-1].stop)
        checks.broadcasts("attn_mask", attn_mask, whole, "batch, heads, all queries, all keys")
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())].expand(-1, -1, *whole[2:])

    def visit(owner: int, held_keys: Tensor, held_values: Tensor) -> Any:
        if owner != ranks.rank and (not length(keys[owner]) or (is_causal and owner > ranks.rank)):
            return None
        mask = None if attn_mask is None else attn_mask[:, :, queries[ranks.rank], keys[owner]]
        return attend(query, held_keys, held_values, mask, is_causal and owner == ranks.rank)

    output, lse = ring.circulate(ranks, key, value, keys, visit)
    return (output, lse) if return_lse else output


def _ranks(group: Any) -> Ranks:
    return Ranks.of(dist.group.WORLD if group is None and dist.is_available() else group, "group")


def _agree(
    ranks: Ranks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    settings: dict[str, Any],
    check: Callable[[], None],
    other: Any,
) -> tuple[list[slice], list[slice]]:
    """Where each rank's queries and keys lie in the sequence. Raises on all ranks or on none."""

    def lengths() -> list[int]:
        checks.operands(query, key, value, checks.HEADS_FIRST)
        tensors = [
            each for each in (query, key, value, other, *settings.values()) if isinstance(each, Tensor)
        ]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise ValueError("attention across ranks has no gradients; call it under torch.no_grad()")
        check()
        return [query.shape[2], key.shape[2]]

    device = query.device if isinstance(query, Tensor) else torch.device("cpu")
    _, everyone = _together(ranks, device, lengths, shared=True)
    facts = {
        "the batch and the heads": [*query.shape[:2], key.shape[1]],
        "the head sizes": [query.shape[3], value.shape[3]],
        "the dtype": str(query.dtype),
        **{name: agreement.describe_setting(each) for name, each in settings.items()},
    }
    agreement.require_same(ranks, facts, device)
    return spans([each[0] for each in everyone]), spans([each[1] for each in everyone])


def _together(
    ranks: Ranks, device: torch.device, function: Callable[[], Any], shared: bool = False
) -> tuple[Any, list[Any]]:
    """The function's result, and every rank's if it is `shared`. If it raises on one rank, all raise."""
    try:
        result = function()
    except Exception as error:
        ranks.share({"problem": f"{type(error).__name__}: {error}"[:_LONGEST_PROBLEM]}, device)
        raise
    everyone = ranks.share({"result": result if shared else None}, device)
    for rank, each in enumerate(everyone):
        if "problem" in each:
            raise ValueError(f"rank {rank} could not attend: {each['problem']}")
    return result, [each["result"] for each in everyone]
