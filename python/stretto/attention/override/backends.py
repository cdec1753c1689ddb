"""A backend's call as one step of a plan."""

import functools
from collections.abc import Callable, Mapping
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.attention import registry
from stretto.attention.common import gpu, modes
from stretto.attention.common.backend import Attention
from stretto.attention.config import AttentionConfig, options_of
from stretto.attention.dense.flash import FlashAttention
from stretto.attention.sparse.sliding_tile import SlidingTileAttention
from stretto.attention.sparse.video_sparse import VideoSparseAttention
from stretto.base.layout import Layout
from stretto.base.log import logger
from stretto.base.work import Work
from stretto.capture.replay.override import Call
from stretto.capture.steps import step
from stretto.integrations.denoisers import Grid
from stretto.runtime.cuda import self_check

_SLIDING_TILE = (6, 8, 8)
# VMoBA's for Wan: whole frames, a patch through all frames, and a box, one layer each.
_MIXTURE_CYCLE = ((2,), (3, 4), (4, 6, 4))
_HIDDEN = -1e4  # the mildest number with which diffusers' models mask a key


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    gate: Tensor | None = None  # for the picture's tokens alone
    scale: float | None = None


def by_token(like: Tensor, heads: int, tokens: int) -> Layout:
    """[batch, heads, tokens, size], lying as projections give it and take it."""
    batch, size = like.shape[0], like.shape[3]
    row = max(heads, 1) * size
    return Layout(like.dtype, (batch, heads, tokens, size), (tokens * row, size, row, 1), like.device)


def describe(
    backend: Attention,
    operands: Operands,
    keys: int,
    note: str = "",
    share: float = 1,
    by_tiles: bool = False,
) -> Work:
    """`share` is the part of the dense arithmetic that it does."""
    query, value = operands.query, operands.value
    flops = 2.0 * prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])
    if type(backend) not in registry.BUILT_IN:
        refusal = f"{backend.name} is not one of Stretto's kernels"
    elif backend.name == "native":
        refusal = "the native backend is PyTorch's operators"
    elif by_tiles and gpu.has_kernels(query, value):
        refusal = self_check.switched_off(query.device).get("sparse_attention", "")
    elif not query.is_cpu or query.dtype not in modes.KERNEL_DTYPES:
        refusal = f"no kernel for {query.dtype} on {query.device.type}"
    else:
        refusal = ""
    detail = f"{list(query.shape)} x {keys} keys{note}"
    return Work(f"{backend.name} attention", detail, "", not refusal, refusal, flops, flops * share, 1)


def find_dense(name: str, query: Tensor, arguments: tuple[str, ...]) -> Attention | None:
    """None, with a warning, for a call that the backend cannot take. That one stays exact."""
    try:
        return registry.for_call(name, query.device.type, query.shape[-1], query.dtype, arguments)  # type: ignore[return-value]
    except ValueError as refusal:
        _warn_once(f"{refusal}. Such calls keep the model's own attention")
        return None


def exact(query: Tensor) -> Attention:
    """The fastest that gives a log-sum-exp."""
    kind = registry.find("flash", query.device.type)
    fits = not isinstance(kind, str) and not kind.why_unsupported(
        query.device.type, query.shape[-1], query.dtype
    )
    return registry.get_backend("flash" if fits else "native", query.device)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def is_planned(backend: Attention) -> bool:
    """Whether a plan's own attention is this backend."""
    return type(backend) is FlashAttention


def attend_densely(call: Call, backend: Attention, operands: Operands, options: Mapping[str, Any]) -> Tensor:
    query, key, value, mask, _, scale = operands

    def attend(query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor:
        return backend(
            query, key, value, **dict(zip(["attn_mask"], masks, strict=False)), scale=scale, **options
        )  # type: ignore[no-any-return]

    tensors = [query, key, value, *([] if mask is None else [mask])]
    return run(call, describe(backend, operands, key.shape[2]), attend, tensors)


def run(call: Call, work: Work, attend: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor:
    """PyTorch's output lies as the query does, and a model may take a view that counts on it."""
    query, value = tensors[0], tensors[2]
    layout = by_token(value, *query.shape[1:3])
    if query.stride(1) > query.stride(2):
        heads, tokens, size = layout.shape[1:]
        layout = layout._replace(strides=(heads * tokens * size, tokens * size, size, 1))
    (output,) = step(call, work, attend, tensors, [layout])
    if output.stride() == layout.strides:
        return output
    return output.new_empty_strided(layout.shape, layout.strides).copy_(output)


def sparse_call(
    backend: Attention, config: AttentionConfig, layer: int, grid: Grid
) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """The function for one layer, and its options with the defaults for this grid."""
    options = options_of(config, layer)
    if isinstance(backend, SlidingTileAttention) and "window" not in options:
        # Half of each axis, so that what a token sees grows with the picture; a tile's neighbours at least.
        counts = _tile_counts(grid, options.get("tile", _SLIDING_TILE))
        options["window"] = tuple(max(3, count // 2 | 1) for count in counts)
    if isinstance(backend, VideoSparseAttention) and options.pop("mixture", False):
        options.setdefault("chunk", _MIXTURE_CYCLE[(layer - config.dense_layers) % len(_MIXTURE_CYCLE)])
        return backend.mixture, options
    return backend, options


def takes_gate(function: Callable[..., Tensor]) -> bool:
    return isinstance(function, VideoSparseAttention)


def attend_sparsely(
    call: Call,
    function: Callable[..., Tensor],
    operands: Operands,
    options: Mapping[str, Any],
    grid: Grid,
    text_first: bool,
) -> Tensor:
    backend: Any = getattr(function, "__self__", function)
    tokens, video, scale = operands.query.shape[2], prod(grid), operands.scale
    if tokens > video and "text" not in backend.features:
        raise ValueError(f"{backend.name} attention lacks the feature text, which this model needs")
    shift = tokens - video if text_first else 0
    extras = {name: each for name in ("mask", "gate") if (each := getattr(operands, name)) is not None}
    names = list(extras)

    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> Tensor:
        given: dict[str, Any] = dict(zip(names, rest, strict=True))
        if shift:
            query, key, value = (each.roll(-shift, 2) for each in (query, key, value))
        if "mask" in given:
            real = _real_text(given.pop("mask").roll(-shift, -1), query.shape[0], video, tokens)
            if tokens > video:
                key, value = (_real_first(each, real) for each in (key, value))
                given["text_lengths"] = real.sum(1).tolist()
        output = function(query, key, value, grid=grid, scale=scale, **given, **options)
        return output.roll(shift, 2) if shift else output

    share = _share_of_tiles(function, options, grid)
    note = f", grid {'x'.join(map(str, grid))}" + (", mixture" if function is not backend else "")
    note += "" if share is None else f", {share:.0%} of the tiles"
    share = 1 - (1 - (share or 1)) * (video / tokens) ** 2
    work = describe(backend, operands, tokens, note, share, by_tiles=function is backend)
    return run(call, work, attend, [*operands[:3], *extras.values()])


def _real_text(mask: Tensor, batch: int, video: int, tokens: int) -> Tensor:
    """[batch, text tokens], from a mask that hides nothing but padding."""
    mask = mask[(None,) * (4 - mask.dim())]
    visible = mask if mask.dtype is torch.bool else mask == 0
    is_binary = mask.dtype is torch.bool or bool((visible | (mask <= _HIDDEN)).all())
    first = visible[:, :1, :1]
    if not (is_binary and bool((visible == first).all()) and bool(first[..., :video].all())):
        raise ValueError(
            "sparse attention takes a mask that hides only the text's padding, from all queries alike; this "
            "model's does more. Compile it with attention='flash' or 'sage'"
        )
    return first[:, 0, 0].expand(batch, tokens)[:, video:]


def _real_first(tensor: Tensor, real: Tensor) -> Tensor:
    """Moves the text's padding behind its real tokens, where it is not already."""
    if not bool((real[:, 1:] & ~real[:, :-1]).any()):
        return tensor
    video, text = tensor.split([tensor.shape[2] - real.shape[1], real.shape[1]], 2)
    order = (~real).to(torch.int8).argsort(dim=1, stable=True)
    return torch.cat([video, text.take_along_dim(order[:, None, :, None], 2)], 2)


def _tile_counts(grid: Grid, tile: Any) -> list[int]:
    return [-(-size // edge) for size, edge in zip(grid, tile, strict=True)]


def _share_of_tiles(function: Any, options: Mapping[str, Any], grid: Grid) -> float | None:
    """That each tile sees. None where that depends on the values."""
    if isinstance(function, SlidingTileAttention):
        counts, window = _tile_counts(grid, options.get("tile", _SLIDING_TILE)), options["window"]
        windows = window if isinstance(window[0], tuple) else [window]
        seen = [prod(min(n, w | 1) for n, w in zip(counts, each, strict=True)) for each in windows]
        return sum(seen) / len(seen) / prod(counts)
    if isinstance(function, VideoSparseAttention):
        count = prod(_tile_counts(grid, options.get("tile", (4, 4, 4))))
        kept = options.get("top_k") or ceil((1 - options.get("sparsity", 0.9)) * count)
        return float(min(max(kept, 1), count) / count)
    return None
