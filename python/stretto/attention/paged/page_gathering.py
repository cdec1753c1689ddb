"""Paged attention in PyTorch's operators, on any device: gathers the pages, then attends densely."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import modes
from stretto.attention.common.dense import UNBOUNDED, Options, Result
from stretto.attention.common.pages import Batch, Pages
from stretto.attention.dense import native

# Sequences are gathered together until their keys have about this many elements.
GROUP_ELEMENTS = 1 << 24


class _Sequence(NamedTuple):
    queries: int
    keys: int  # those that its window leaves
    length: int
    start: int
    row: int


def read(pages: Pages, table: Tensor, tokens: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values, [sequences, key heads, tokens, size], for `tokens` of [sequences, tokens]."""
    size = pages.keys.shape[1]
    slots = table.gather(1, tokens // size), tokens % size

    def part(cache: Tensor, scales: Tensor | None) -> Tensor:
        rows = cache[slots] if scales is None else cache[slots] * scales[slots][..., None]
        return rows.to(dtype).transpose(1, 2)

    return part(pages.keys, pages.key_scales), part(pages.values, pages.value_scales)


def write(key: Tensor, value: Tensor, pages: Pages, batch: Batch) -> None:
    blocks, size = pages.keys.shape[:2]
    for name, each in zip(("key_cache", "value_cache", "key_scales", "value_scales"), pages, strict=True):
        if each is not None and any(
            n > 1 and not step for n, step in zip(each.shape, each.stride(), strict=True)
        ):
            raise ValueError(f"{name} must not be broadcast; got strides {list(each.stride())}")
    flat = _core.check_page_table(batch.capsules(), key.shape[0], blocks, size, True)
    places = torch.tensor(flat, dtype=torch.int64, device=key.device)
    slots = places // size, places % size
    for rows, cache, scales in (
        (key, pages.keys, pages.key_scales),
        (value, pages.values, pages.value_scales),
    ):
        if scales is None:
            cache[slots] = rows.to(cache.dtype)
        else:
            cache[slots], scales[slots] = _quantised(rows.detach().float())


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A row that is not finite gets the scale NaN."""
    scales = (rows.abs().amax(-1, keepdim=True) / 127).nan_to_num(torch.nan, torch.nan)
    codes = torch.where(scales > 0, rows / scales, 0).round().clamp(-127, 127)
    return codes.to(torch.int8), scales[..., 0]


def attend(query: Tensor, pages: Pages, batch: Batch, options: Options) -> Result:
    tokens, heads, _ = query.shape
    blocks, block_size, key_heads, size = pages.keys.shape
    _core.check_page_table(batch.capsules(), tokens, blocks, block_size, False)
    device = query.device
    table = batch.block_table.to(device, torch.int64)
    output = query.new_empty(tokens, heads, pages.values.shape[3])
    lse = modes.widened(query.new_empty(heads, tokens)) if options.return_lse else None
    operand = query if query.dtype == pages.keys.dtype else modes.widened(query)  # nothing is rounded twice
    for group in _groups(batch, options.left, GROUP_ELEMENTS // (key_heads * size)):
        _, keys, lengths, starts, rows = torch.tensor(group, device=device).T[:, :, None]
        longest, queries = group[0].keys, starts + torch.arange(group[0].queries, device=device)
        # Sequences end together. A shorter one repeats its first key, hidden, so no unused slot is read.
        back = torch.arange(longest, 0, -1, device=device)
        mask = None if group[-1].keys == longest else (back <= keys)[:, None, None]
        key, value = read(pages, table[rows[:, 0]], lengths - torch.minimum(back, keys), operand.dtype)
        with modes.without_autocast(query):
            part, sums = native.attend(operand[queries].transpose(1, 2), key, value, mask, options)
        output[queries] = part.transpose(1, 2).to(query.dtype)
        if lse is not None and sums is not None:
            lse[:, queries] = sums.transpose(0, 1)
    return output, lse


def _groups(batch: Batch, left: int, most_keys: int) -> Iterator[list[_Sequence]]:
    """Sequences with as many queries, the longest first, and none less than half as long."""
    sequences = []
    for row, (start, end), length in zip(
        range(len(batch.lengths)), pairwise(batch.query_starts.tolist()), batch.lengths.tolist(), strict=True
    ):
        if end > start:
            keys = length if left == UNBOUNDED else min(length, left + end - start)
            sequences.append(_Sequence(end - start, keys, length, start, row))
    group: list[_Sequence] = []
    for each in sorted(sequences, reverse=True):
        if group and (
            each.queries != group[0].queries
            or 2 * each.keys < group[0].keys
            or len(group) * group[0].keys >= most_keys
        ):
            yield group
            group = []
        group.append(each)
    if group:
        yield group
