"""The CUDA kernels for paged and block-sparse attention, against the definitions in float64."""

import itertools
import math
import random

import pytest
import torch

import attention_reference as reference
from stretto.attention.paged.block import BlockAttention
from stretto.attention.sparse.sliding_tile import SlidingTileAttention
from stretto.runtime.cuda import library, self_check

pytestmark = pytest.mark.device
HALVES = (torch.float16, torch.bfloat16)


def paged(draw, device, dtype, quantised, lengths, counts, size):
    """The arguments of a call, and the keys and values that its cache holds. Unused slots are NaN."""
    block, groups, share, width = (
        draw.choice([1, 16, 40]),
        draw.randint(1, 2),
        draw.choice([1, 3]),
        draw.choice([size, 24]),
    )
    used = [-(-length // block) for length in lengths]
    free = iter(draw.sample(range(sum(used) + 1), sum(used)))
    table = torch.tensor([[next(free) if i < count else 10**9 for i in range(max(used))] for count in used])
    shape = (sum(used) + 1, block, groups)
    caches = [
        torch.full((*shape, n), 99 if quantised else math.nan).to(torch.int8 if quantised else dtype)
        for n in (size, width)
    ]
    scales = {name: torch.full(shape, math.nan) for name in ("key_scales", "value_scales") if quantised}
    starts = [torch.tensor([0, *itertools.accumulate(each)]) for each in (lengths, counts)]
    news = (torch.randn(sum(lengths), groups, n).to(dtype) for n in (size, width))
    BlockAttention().write(*news, *caches, table, starts[0], torch.tensor(lengths), **scales)
    slots = tuple(
        torch.tensor([(table[s, t // block], t % block) for s, n in enumerate(lengths) for t in range(n)]).T
    )
    held = [each[slots].double() for each in caches]
    for each, factors in zip(held, scales.values(), strict=False):
        each *= factors[slots][..., None]
    query = (3 * torch.randn(sum(counts), groups * share, size)).to(dtype)
    arguments = [each.to(device) for each in (query, *caches, table, starts[1], torch.tensor(lengths))]
    return arguments, {name: each.to(device) for name, each in scales.items()}, query, held


@pytest.mark.parametrize("seed", range(12))
def test_paged_attention_matches_the_definition_and_reads_no_unused_slot(gpu, seed):
    draw, dtype = random.Random(seed), HALVES[seed % 2]
    lengths = [draw.choice([0, 1, 16, draw.randint(2, 70), draw.randint(520, 600)]) for _ in range(3)] + [5]
    counts = [min(length, draw.choice([0, 1, 1, 3, 30])) for length in lengths[:-1]] + [1]
    arguments, scales, query, held = paged(
        draw, gpu, dtype, seed % 3 == 0, lengths, counts, draw.choice([8, 64, 80, 128])
    )
    is_causal, window = draw.random() < 0.7, draw.choice([None, None, (0, 0), (5, 2), (300, -1)])
    options = {"scale": draw.choice([None, 0.11]), "softcap": draw.choice([None, None, 4.0])}
    sinks = draw.choice([None, 3 * torch.randn(query.shape[1])])
    output, lse = BlockAttention()(
        *arguments,
        is_causal=is_causal,
        window=window,
        sinks=None if sinks is None else sinks.to(gpu),
        return_lse=True,
        **options,
        **scales,
    )
    assert self_check.passes(gpu) == {"paged_attention": 1}
    parts = []
    for operands in zip(query.split(counts), *(each.split(lengths) for each in held), strict=True):
        visible = reference.band(len(operands[0]), len(operands[1]), is_causal, window, "bottom_right")
        parts.append(
            reference.attend(*(x.transpose(0, 1)[None] for x in operands), visible, sinks=sinks, **options)
        )
    # An int8 cache is rounded to the query's type on its way to the tensor cores.
    slack = 3 * reference.TOLERANCES[dtype] * bool(scales)
    reference.assert_near(output.cpu(), torch.cat([out[0].transpose(0, 1) for out, _ in parts]), dtype, slack)
    reference.assert_near(
        lse.cpu(), torch.cat([sums[0] for _, sums in parts], 1), torch.float32, 1e-4 + slack
    )


def test_a_bad_table_is_refused_before_any_kernel_reads_it(gpu):
    arguments, *_ = paged(random.Random(0), gpu, torch.float16, False, [5], [1], 64)
    BlockAttention()(*arguments)
    arguments[3] = arguments[3] + 100
    with pytest.raises(IndexError, match="block_table"):
        BlockAttention()(*arguments)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.float16, 20), (torch.float16, 136)])
def test_other_heads_take_pytorchs_operators(gpu, dtype, size):
    arguments, _, query, held = paged(random.Random(0), gpu, dtype, False, [9], [1], size)
    expected, _ = reference.attend(*(x.transpose(0, 1)[None] for x in (query, *held)))
    reference.assert_near(BlockAttention()(*arguments).cpu(), expected[0].transpose(0, 1), dtype)
    assert self_check.passes(gpu) == {}


def sliding(seed, device):
    """The result and the definition's, for ragged tiles and text whose padding is NaN."""
    draw, dtype = random.Random(seed), HALVES[seed % 2]
    grid, tile = (
        (draw.randint(2, 4), draw.randint(3, 7), draw.randint(3, 9)),
        draw.choice([(1, 2, 2), (2, 3, 4), (3, 5, 6)]),
    )
    video, text, size = math.prod(grid), draw.choice([0, 70]), draw.choice([8, 64, 72])
    lengths, window = [draw.choice([0, text, text // 2]) for _ in range(2)], draw.choices([1, 3], k=3)
    operands = [
        (spread * torch.randn(2, video + text, heads, size)).to(dtype).transpose(1, 2)
        for spread, heads in ((3, 2), (1, 1), (1, 1))
    ]
    visible = reference.with_text(reference.sliding_window(grid, tile, window), operands[0], lengths)
    expected = reference.attend(*operands, visible)[0]
    for b, length in enumerate(lengths):
        operands[1][b, :, video + length :] = operands[2][b, :, video + length :] = math.nan
    moved = (each.to(device) for each in operands)
    return (
        SlidingTileAttention()(*moved, grid=grid, tile=tile, window=window, text_lengths=lengths).cpu(),
        expected,
        dtype,
    )


@pytest.mark.parametrize("seed", range(8))
def test_sparse_attention_matches_the_definition(gpu, seed):
    reference.assert_near(*sliding(seed, gpu))
    assert set(self_check.passes(gpu)) == {"sparse_attention"}


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_faulty_kernel_is_switched_off(stand_in, accelerator_device, monkeypatch, fault):
    if fault == "fails":
        stand_in.set_fault("launches fail")
    else:
        monkeypatch.setattr(library, "call", lambda name, tensors, *_: tensors[-1].zero_())
    reference.assert_near(*sliding(0, accelerator_device))
    assert list(self_check.switched_off(accelerator_device)) == ["sparse_attention"]
