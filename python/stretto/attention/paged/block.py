"""Attention over a paged cache: in Stretto's kernels on the CPU and CUDA, else in PyTorch's operators."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import checks, dense, gpu, launching, modes
from stretto.attention.common.backend import Attention
from stretto.attention.common.pages import Batch, Pages
from stretto.attention.paged import page_gathering
from stretto.base.calls import capsule, execution


class BlockAttention(Attention):
    name = "block"
    paged = True
    features = frozenset({"causal", "gqa", "window", "softcap", "sinks", "lse"})

    def __call__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        query_starts: Tensor,
        lengths: Tensor,
        *,
        is_causal: bool = True,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> Any:
        """Attends from each sequence's newest tokens to all its tokens, which the cache holds already.

        query: [tokens, heads, head size]; sequence b has rows query_starts[b] to query_starts[b + 1].
        key_cache, value_cache: [blocks, block size, key heads, head size], of a float type or int8.
        block_table: [sequences, any]; token t of sequence b is in block block_table[b, t // block size].
        lengths: [sequences], counting the queries' own tokens.
        key_scales, value_scales: float32 [blocks, block size, key heads], for an int8 cache.

        The lse is [heads, tokens]. Entries of the table and slots of the cache past a sequence's length are
        never read.
        """
        checks.tensor("query", query, checks.PACKED)
        self._require_support(query)
        pages = Pages(key_cache, value_cache, key_scales, value_scales)
        pages.check(query.device)
        _, heads, size = query.shape
        if key_cache.shape[3] != size or heads % key_cache.shape[2]:
            raise ValueError(
                f"key_cache must have heads that divide query's {heads}, and its head size, {size}; "
                f"got shape {list(key_cache.shape)}"
            )
        batch = Batch(block_table, query_starts, lengths)
        batch.check()
        options = dense.read_options(
            query, is_causal, scale, window, softcap, sinks, "bottom_right", return_lse
        )
        dense.check_sinks(sinks, query, heads)
        output, lse = attend(query, pages, batch, options)
        return (output, lse) if return_lse else output

    def write(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        query_starts: Tensor,
        lengths: Tensor,
        *,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> None:
        """Stores each sequence's newest tokens, [tokens, key heads, head size], in the cache's type.

        The other arguments are those of the call that follows. After an error nothing has been written.
        """
        checks.tensor("key", key, checks.PACKED)
        pages = Pages(key_cache, value_cache, key_scales, value_scales)
        pages.check(key.device)
        pages.check_new(key, value, key.shape[0])
        batch = Batch(block_table, query_starts, lengths)
        batch.check()
        write(key, value, pages, batch)


def _kernels_can_take(pages: Pages, query: Tensor, *others: Tensor | None) -> bool:
    if pages.keys.dtype is torch.float64 or any(
        each is not None and each.dtype is torch.float64 for each in others
    ):
        return False
    return modes.kernels_can_take(query, *pages, *others)


def attend(query: Tensor, pages: Pages, batch: Batch, options: dense.Options) -> dense.Result:
    """Checks only what is in the batch's tables."""
    sinks = [] if options.sinks is None else [options.sinks.float()]
    if not _kernels_can_take(pages, query, *sinks):
        plain = partial(page_gathering.attend, query, pages, batch, options)
        if gpu.kernels_can_take(query, *pages, *sinks) and all(
            map(gpu.has_aligned_rows, (pages.keys, pages.values))
        ):
            return gpu.attend_pages(query, pages, batch, sinks, options, plain)
        return plain()
    start = time.perf_counter()
    tokens, heads, _ = query.shape
    output = query.new_empty(tokens, heads, pages.values.shape[3])
    lse = query.new_empty(heads, tokens, dtype=torch.float32) if options.return_lse else None
    _core.attend_pages(
        _capsules((query, output, lse)),
        _capsules(pages),
        batch.capsules(),
        _capsules(sinks),
        options.scale,
        (options.left, options.right),
        options.softcap,
        execution(),
    )
    launching.record(BlockAttention.name, query, pages.keys, start)
    return output, lse


def write(key: Tensor, value: Tensor, pages: Pages, batch: Batch) -> None:
    """Checks only what is in the batch's tables."""
    if _kernels_can_take(pages, key, value):
        _core.write_pages(_capsules((key, value)), _capsules(pages), batch.capsules(), execution())
    else:
        page_gathering.write(key, value, pages, batch)


def _capsules(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [capsule(each) for each in tensors if each is not None]
