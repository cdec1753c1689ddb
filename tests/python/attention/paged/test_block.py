import itertools
import json
import math
import random

import pytest
import torch

import attention_reference as reference
import stretto
from stretto import _core
from stretto.attention import get_backend
from stretto.attention.common import modes
from stretto.attention.paged import page_gathering

block = get_backend("block", "cpu")


@pytest.fixture(params=["pytorch", *_core.supported_isas()])
def way(request, monkeypatch):
    """PyTorch's operators, as on other devices, and then the kernels of each instruction set."""
    if request.param == "pytorch":
        monkeypatch.setattr(modes, "are_plain", lambda *_: False)
    else:
        monkeypatch.setenv("STRETTO_ISA", request.param)
        monkeypatch.delattr(page_gathering, "attend")
        monkeypatch.delattr(page_gathering, "write")


class Case:
    """Sequences in shuffled blocks. Unused slots are NaN, and unused entries of the table are wrong."""

    def __init__(self, draw, lengths, counts, dtype, cache_dtype, spread=3):
        size, block_size = draw.choice([1, 7, 16, 24, 64, 80, 128]), draw.choice([1, 3, 16, 16, 40, 128])
        width, groups, share = draw.choice([size, size, 33]), draw.randint(1, 3), draw.choice([1, 2, 3, 5])
        used = [-(-length // block_size) for length in lengths]
        free = draw.sample(range(sum(used) + 2), sum(used))
        table = torch.full((len(lengths), max(used) + 1), draw.choice([-1, 10**9]))
        for row, count in zip(table, used, strict=True):
            row[:count] = torch.tensor([free.pop() for _ in range(count)], dtype=torch.int64)
        index = draw.choice([torch.int32, torch.int64])
        self.tables = [
            reference.scattered(draw, torch.as_tensor(each).to(index))
            for each in (table, [0, *itertools.accumulate(counts)], lengths)
        ]
        shape, quantised = (sum(used) + 2, block_size, groups), cache_dtype is torch.int8
        self.caches = [
            reference.scattered(draw, torch.full((*shape, n), 99 if quantised else math.nan).to(cache_dtype))
            for n in (size, width)
        ]
        names = ("key_scales", "value_scales") if quantised else ()
        self.scales = {name: reference.scattered(draw, torch.full(shape, math.nan)) for name in names}
        self.given = [torch.randn(sum(lengths), groups, n).to(dtype) for n in (size, width)]
        everything = torch.tensor([0, *itertools.accumulate(lengths)])
        news = [reference.scattered(draw, each) for each in self.given]
        block.write(*news, *self.caches, self.tables[0], everything, self.tables[2], **self.scales)
        tokens = [
            (table[s, t // block_size], t % block_size) for s, n in enumerate(lengths) for t in range(n)
        ]
        slots = tuple(torch.tensor(tokens, dtype=torch.int64).reshape(-1, 2).T)
        self.held = [each[slots].double() for each in self.caches]
        for each, scales in zip(self.held, self.scales.values(), strict=False):
            each *= scales[slots][..., None]
        self.query = reference.scattered(
            draw, (spread * torch.randn(sum(counts), groups * share, size)).to(dtype)
        )
        self.lengths, self.counts = lengths, counts

    def run(self, **options):
        return block(self.query, *self.caches, *self.tables, **self.scales, **options)

    def expected(self, is_causal=True, window=None, **options):
        parts = []
        splits = self.query.split(self.counts), *(each.split(self.lengths) for each in self.held)
        for operands in zip(*splits, strict=True):
            visible = reference.band(len(operands[0]), len(operands[1]), is_causal, window, "bottom_right")
            parts.append(reference.attend(*(x.transpose(0, 1)[None] for x in operands), visible, **options))
        return torch.cat([out[0].transpose(0, 1) for out, _ in parts]), torch.cat(
            [lse[0] for _, lse in parts], 1
        )


@pytest.mark.parametrize("seed", range(40))
def test_a_mixed_batch_matches_the_definition_and_reads_no_unused_slot(way, seed):
    draw, dtype = random.Random(seed), reference.DTYPES[seed % 3]
    lengths = [draw.choice([0, 1, 16, draw.randint(2, 70), draw.randint(250, 600)]) for _ in range(4)]
    counts = [min(length, draw.choice([0, 1, 1, 1, 3, 8, 9, 16, 50])) for length in lengths]
    lengths, counts = [*lengths, 5], [*counts, 1]
    cache_dtype = draw.choice([dtype, dtype, torch.int8, torch.bfloat16])
    spread = draw.choice([3, 3, 300])
    case = Case(draw, lengths, counts, dtype, cache_dtype, spread)
    options = {
        "is_causal": draw.random() < 0.7,
        "window": draw.choice([None, None, (0, 0), (5, 2), (300, -1)]),
        "scale": draw.choice([None, 0.11]),
        "softcap": draw.choice([None, None, 4.0]),
        "sinks": draw.choice([None, 3 * torch.randn(case.query.shape[1])]),
    }
    output, lse = case.run(return_lse=True, **options)
    expected, expected_lse = case.expected(**options)
    slack = 1e-6 * spread  # float32's rounding of such scores
    reference.assert_near(output, expected, dtype, slack)
    assert lse.dtype is torch.float32
    torch.testing.assert_close(lse.double(), expected_lse, atol=2e-5 + slack, rtol=2e-6)


@pytest.mark.parametrize("cache_dtype", [*reference.DTYPES, torch.int8])
def test_writing_rounds_to_the_nearest_and_leaves_other_slots_alone(way, cache_dtype):
    case = Case(random.Random(3), [5, 0, 37], [1, 0, 1], torch.float32, cache_dtype)
    for given, held in zip(case.given, case.held, strict=True):
        if cache_dtype is torch.int8:
            assert ((held - given).abs() <= given.abs().amax(-1, keepdim=True) / 127 * 0.5001).all()
        else:
            assert torch.equal(held, given.to(cache_dtype).double())
    for each in case.scales.values() or case.caches:
        assert (~each.isnan().flatten(2).all(2)).sum() == 42


def test_quantising_keeps_zeros_and_passes_nan_on(way):
    rows = torch.tensor([0.0, math.nan, math.inf, 2.0])[:, None, None].repeat(1, 1, 19)
    rows[:, :, 1:] = 0
    caches, scales = torch.ones(2, 4, 1, 1, 19, dtype=torch.int8), torch.ones(2, 4, 1, 1)
    tables = torch.arange(4)[:, None], torch.arange(5), torch.ones(4, dtype=torch.int64)
    named = {"key_scales": scales[0], "value_scales": scales[1]}
    block.write(rows, rows, *caches, *tables, **named)
    output = block(torch.ones(4, 1, 19), *caches, *tables, **named)
    torch.testing.assert_close(output[:, 0, 0], torch.tensor([0, math.nan, math.nan, 2]), equal_nan=True)


@pytest.mark.parametrize("lengths", [[0], [0, 7]])
def test_a_step_may_be_empty(lengths):
    case = Case(random.Random(0), lengths, [0] * len(lengths), torch.float32, torch.float32)
    output, lse = case.run(return_lse=True)
    assert (output.shape[:2], lse.shape) == (case.query.shape[:2], case.query.shape[1::-1])


def test_a_sequence_gives_the_same_bits_alone_and_on_any_threads():
    case, threads = (
        Case(random.Random(1), [2500, 700, 3], [1, 2, 1], torch.float32, torch.float32),
        torch.get_num_threads(),
    )
    together = case.run()
    try:
        torch.set_num_threads(1)
        table, _, lengths = case.tables
        alone = block(case.query[:1], *case.caches, table[:1], torch.tensor([0, 1]), lengths[:1])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone, together[:1])


def test_blocks_beyond_32_bits_of_offset_are_reached():
    blocks = (1 << 21) + 1  # of 1,024 elements; untouched memory costs nothing
    cache = torch.empty(blocks, 16, 1, 64, dtype=torch.bfloat16)
    rows = torch.randn(12, 1, 64).bfloat16()
    tables = torch.tensor([[blocks - 1]], dtype=torch.int32), torch.tensor([0, 12]), torch.tensor([12])
    block.write(rows, rows, cache, cache, *tables)
    expected, _ = reference.attend(*[rows.transpose(0, 1)[None]] * 3, reference.band(12, 12, True))
    reference.assert_near(block(rows, cache, cache, *tables)[:, 0], expected[0, 0], torch.bfloat16)
    last = block(rows[-1:], cache, cache, tables[0], torch.tensor([0, 1]), tables[2])
    reference.assert_near(last[0, 0], expected[0, 0, -1], torch.bfloat16)


def test_float64_and_gradients_run_in_pytorch():
    case = Case(random.Random(5), [20, 9], [1, 9], torch.float64, torch.float64)
    reference.assert_near(case.run(), case.expected()[0], torch.float64)
    case = Case(random.Random(5), [20, 9], [1, 9], torch.float32, torch.float32)
    case.query.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(x.square().sum(), case.query)[0] for x in (case.run(), case.expected()[0])
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_pytorchs_form_takes_similar_sequences_together(monkeypatch):
    monkeypatch.setattr(modes, "are_plain", lambda *_: False)
    lengths = [*range(40, 60), 3, 500]
    case, shapes, read = (
        Case(random.Random(2), lengths, [1] * 22, torch.float32, torch.float32),
        [],
        page_gathering.read,
    )
    monkeypatch.setattr(
        page_gathering, "read", lambda *args: shapes.append(tuple(args[2].shape)) or read(*args)
    )
    reference.assert_near(case.run(), case.expected()[0], torch.float32)
    assert shapes == [(1, 500), (20, 59), (1, 3)]


def arguments():
    return {
        "key_cache": torch.ones(4, 4, 2, 8),
        "value_cache": torch.ones(4, 4, 2, 8),
        "block_table": torch.tensor([[0, 2], [1, -1]]),
        "query_starts": torch.tensor([0, 2, 3]),
        "lengths": torch.tensor([6, 1]),
    }


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("block_table", [[0, 4], [1, -1]], r"block_table\[0, 1\] must be one of the 4 blocks; got 4"),
        ("block_table", [[0, 2], [-1, 1]], r"block_table\[1, 0\] must be one of the 4 blocks; got -1"),
        ("block_table", [[0, 2**32], [1, 1]], r"block_table\[0, 1\] must be one of the 4 blocks"),
        ("block_table", [[0.0, 2], [1, 1]], "block_table must be of int32 or int64"),
        ("block_table", [0, 2], r"block_table must be \[sequences, blocks\]"),
        ("lengths", [9, 1], r"lengths\[0\] must be from its 2 queries to the 8 tokens"),
        ("lengths", [1, 1], r"lengths\[0\] must be from its 2 queries"),
        ("lengths", [6, 2**63 - 1], r"lengths\[1\] must be from its 1 queries"),
        ("lengths", [6], "lengths must have 2 entries"),
        ("query_starts", [0, 4, 3], "query_starts must not fall"),
        ("query_starts", [0, 1, 2], "query_starts must go from 0 to the 3 tokens"),
        ("query_starts", [0, 3], "query_starts must have 3 entries"),
        ("key_cache", torch.ones(4, 4, 2, 5), "key(_cache)? must .* head size"),
        ("key_cache", torch.ones(4, 0, 2, 8), "key_cache must .* not empty"),
        ("value_cache", torch.ones(3, 4, 2, 8), "value_cache must begin as key_cache"),
        ("value_cache", torch.ones(4, 4, 2, 8).half(), "value_cache must be torch.float32"),
        ("key_scales", torch.ones(4, 4, 2), "key_scales must be given with an int8 cache, and with no other"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(way, name, value, said):
    good, query, new = arguments(), torch.ones(3, 4, 8), torch.zeros(3, 2, 8)
    assert block(query, **good).shape == (3, 4, 8)
    bad = {**good, name: torch.as_tensor(value)}
    for call in (lambda: block(query, **bad), lambda: block.write(new, new, **bad)):
        with pytest.raises((ValueError, IndexError, TypeError), match=said):
            call()
    assert good["key_cache"].all()


def test_two_new_tokens_may_not_share_a_slot(way):
    new = torch.zeros(3, 2, 8)
    clash = {"block_table": torch.tensor([[0, 2], [2, -1]])}
    with pytest.raises(ValueError, match="a slot of its own; got row 0 of block 2 twice"):
        block.write(new, new, **{**arguments(), **clash})
    with pytest.raises(ValueError, match="key_cache must not be broadcast"):
        block.write(new, new, **{**arguments(), "key_cache": torch.ones(8).expand(4, 4, 2, 8)})


def test_a_profile_shows_the_call(tmp_path):
    with stretto.profile(tmp_path / "trace.json"):
        block(torch.ones(3, 4, 8), **arguments())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "kernel"] == ["attention"]
