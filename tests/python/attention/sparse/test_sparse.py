"""sliding_tile and video_sparse against dense attention under the masks that their definitions give."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attention_reference as reference
import stretto
from attention_reference import DTYPES, assert_near
from stretto.attention import get_backend
from stretto.attention.common import modes
from stretto.attention.dense import native
from stretto.attention.sparse import gathering
from support import Function

sliding, sparse = get_backend("sliding_tile", "cpu"), get_backend("video_sparse", "cpu")


class Case:
    """A video with ragged tiles, and maybe text, whose padding holds NaN."""

    def __init__(self, seed, largest=(5, 9, 10), spread=3):
        print("seed", seed)
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.dtype, batch, text = DTYPES[seed % 3], draw.randint(1, 2), draw.choice([0, 0, 1, 19])
        self.grid = tuple(max(draw.randint(1, each), draw.randint(1, each)) for each in largest)
        self.tile = draw.choice([(1, 2, 2), (2, 2, 3), (2, 3, 4), (4, 4, 4), (1, 1, 5), (3, 8, 2), (6, 8, 8)])
        self.video = math.prod(self.grid)
        self.lengths = draw.choice([None, [draw.choice([0, text, text // 2]) for _ in range(batch)]])
        self.operands = reference.operands(draw, self.dtype, batch, *[self.video + text] * 2, spread)
        self.heads, self.scale = self.operands[0].shape[1], draw.choice([None, None, 0.1, -0.1])
        self.numbers = reference.tile_numbers(self.grid, self.tile)
        self.tiles = int(self.numbers.max()) + 1

    def run(self, attend, *arguments, **options):
        query, key, value = self.operands
        key, value = (reference.scattered(self.draw, each) for each in (key, value))
        for b, length in enumerate(self.lengths or ()):
            key[b, :, self.video + length :] = value[b, :, self.video + length :] = math.nan
        options |= {"grid": self.grid, "text_lengths": self.lengths, "scale": self.scale}
        return attend(query, key, value, *arguments, **options)

    def expect(self, among_video):
        visible = reference.with_text(among_video, self.operands[0], self.lengths)
        return reference.attend(*self.operands, visible, scale=self.scale)[0]

    def by_token(self, tile_mask):
        return tile_mask[..., self.numbers, :][..., self.numbers]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(gathering, "GATHERED_ELEMENTS", 50_000)


def test_the_reference_window_slides_inward_at_a_border():
    seen = reference.sliding_window((6, 1, 1), (1, 1, 1), (3, 1, 1)).int().tolist()
    assert (seen[0], seen[2], seen[5]) == ([1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1])


def test_sliding_tiles_match_their_windows(form):
    for seed in range(21):
        case = Case(seed, spread=30 if seed % 5 == 4 else 3)
        windows = [
            case.draw.choices([1, 1, 2, 3, 4, 7], k=3) for _ in range(case.draw.choice([1, case.heads]))
        ]
        visible = torch.stack([reference.sliding_window(case.grid, case.tile, each) for each in windows])
        window = case.draw.choice([windows, torch.tensor(windows)]) if len(windows) > 1 else windows[0]
        result = case.run(sliding, tile=case.tile, window=window)
        assert_near(result, case.expect(visible), case.dtype, slack=1e-4 * (seed % 5 == 4))


def test_video_sparse_matches_its_selection_and_gate(form):
    compared = []
    for seed in range(21):
        case = Case(seed)
        query, key, value = (
            reference.tile_means(each, case.numbers, case.heads).to(case.dtype).double()
            for each in case.operands
        )
        options = case.draw.choice([{"sparsity": case.draw.choice([0, 0.5, 0.7, 0.9, 1])}, {"top_k": 3}])
        kept = options.get("top_k") or max(1, math.ceil((1 - options["sparsity"]) * case.tiles))
        scores, scale = query @ key.mT, case.scale or query.shape[-1] ** -0.5
        ranked = torch.nn.functional.pad(scores.sort(descending=True).values, (0, 4), value=-1e9)
        last = min(kept, case.tiles) - 1
        expected = case.expect(case.by_token(scores >= ranked[..., last, None]))
        gate = case.draw.choice([None, torch.randn(expected.shape), torch.randn(expected.shape[-1])])
        if gate is not None:
            gate = reference.scattered(case.draw, gate.to(case.dtype))
            coarse = ((scores * scale).softmax(-1) @ value)[:, :, case.numbers]
            expected[:, :, : case.video] += gate.expand(expected.shape)[:, :, : case.video] * coarse
        result = case.run(sparse, tile=case.tile, gate=gate, **options)
        # Where the last tile kept and the first left out are within rounding, either is right.
        margin = torch.finfo(case.dtype).eps * scores.abs().amax(-1) + 1e-5
        clear = torch.ones(expected.shape[:3], dtype=torch.bool)
        clear[:, :, : case.video] = (ranked[..., last] - ranked[..., last + 1] > margin)[:, :, case.numbers]
        assert_near(result[clear], expected[clear], case.dtype)
        compared.append(clear.flatten())
    assert torch.cat(compared).float().mean() > 0.85


def test_equal_scores_go_to_the_earlier_tiles_and_the_count_is_taken_in_doubles(form):
    query, value = (4 * torch.randn(2, 1, 1, 20, 4)).round()  # so that the scores are exact
    result = sparse(query, torch.ones_like(query), value, grid=(10, 1, 2), tile=(1, 1, 2), sparsity=0.7)
    assert_near(result, value[:, :, :8].double().mean(2, keepdim=True).expand_as(value), torch.float32)


def test_any_mask_over_tiles_is_obeyed(form):
    for seed in range(24):
        case = Case(seed)
        leading = case.draw.choice(
            [(), (case.heads,), (len(case.operands[0]), 1), case.operands[0].shape[:2]]
        )
        mask = torch.rand(*leading, case.tiles, case.tiles) < case.draw.choice([0, 0.15, 0.5, 1])
        result = case.run(sparse.masked, reference.scattered(case.draw, mask), tile=case.tile)
        assert_near(result, case.expect(case.by_token(mask)), case.dtype)


def test_any_mask_over_runs_is_obeyed_and_hidden_blocks_are_not_read(form):
    for seed in range(30):
        draw, dtype = random.Random(seed), DTYPES[seed % 3]
        queries, keys = draw.choices([0, 1, 30, 64, 129, 300], k=2)
        query, key, value = reference.operands(draw, dtype, 2, queries, keys)
        rows, columns = draw.choices([1, 5, 16, 64, 250], k=2)
        mask = torch.rand(draw.choice([1, query.shape[1]]), -(-queries // rows), -(-keys // columns)) < 0.5
        mask[..., 1:2] = False
        visible = mask[:, torch.arange(queries) // rows][..., torch.arange(keys) // columns]
        expected = reference.attend(query, key, value, visible)[0]
        key[:, :, columns : 2 * columns] = value[:, :, columns : 2 * columns] = math.nan
        result = sparse.masked(
            query, key, value, mask, block_size=rows if rows == columns else (rows, columns)
        )
        assert_near(result, expected, dtype)


@pytest.mark.parametrize(
    ("group", "by_count"),
    [(g, c) for g in ("query_head", "head_global", "overall", "block") for c in (False, True)][:-1],
)
def test_mixtures_match_their_selection(form, group, by_count):
    for seed in range(6):
        case = Case(seed + 10 * len(group), largest=(4, 6, 7))
        frames, rows, columns = case.grid
        chunk, tile = [(1, (1, rows, columns)), ((2, 3), (frames, 2, 3)), ((2, 4, 3),) * 2][seed // 2]
        top_k, threshold = (
            case.draw.choice([1, 2, 3, 99]) if by_count else None,
            case.draw.choice([0, 0.25, 0.6]),
        )
        numbers = reference.tile_numbers(case.grid, tile)
        chosen = reference.mixture(*case.operands[:2], numbers, top_k, threshold, group)
        result = case.run(sparse.mixture, chunk=chunk, top_k=top_k, threshold=threshold, threshold_type=group)
        assert_near(result, case.expect(chosen[..., numbers]), case.dtype)


GRID = (4, 4, 6)
CALLS = {
    "sliding_tile": lambda *x, grid=GRID: sliding(*x, grid=grid, tile=(2, 2, 4), window=(1, 3, 1)),
    "video_sparse": lambda *x, grid=GRID: sparse(*x, grid=grid, tile=(2, 2, 4), top_k=3, gate=x[0]),
    "masked": lambda *x, grid=GRID: sparse.masked(*x, torch.eye(x[0].shape[2] // 8) > 0, block_size=8),
    "mixture": lambda *x, grid=GRID: sparse.mixture(*x, grid=grid, chunk=(2, 4, 6), top_k=2),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
def test_gradients_flow_through_the_pytorch_form(call):
    inputs = [torch.randn(1, 1, 104, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@each_call
def test_an_empty_batch_and_autocast_are_taken(call):
    x = torch.randn(1, 2, 96, 8)
    assert call(x[:0], x[:0], x[:0]).shape == (0, 2, 96, 8)
    narrow = x.bfloat16()
    with torch.autocast("cpu"):
        result = call(x, x, narrow)
    torch.testing.assert_close(result, call(narrow, narrow, narrow), atol=0, rtol=0)


@each_call
def test_a_compiled_module_calls_the_kernel(call, launches, no_grad):
    x, module = torch.randn(1, 2, 96, 8), stretto.compile(Function(lambda x: call(x, x, x) + 1))
    results = module(x), module(x)
    assert len(launches) == 2
    torch.testing.assert_close(results[1], call(x, x, x) + 1)


class Meter(TorchDispatchMode):
    """Being watched, a backend runs in PyTorch's operators."""

    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, each.untyped_storage().nbytes())
            self.dtypes.add(each.dtype)
        return result


@each_call
def test_the_pytorch_form_is_sparse_in_memory_and_work_and_needs_no_float64(call, monkeypatch):
    grid, pairs, attend = (16, 8, 12), [], native.attend
    x = torch.randn(1, 1, math.prod(grid), 8)
    monkeypatch.setattr(
        native,
        "attend",
        lambda q, k, *rest: pairs.append(q[..., 0].numel() * k.shape[2]) or attend(q, k, *rest),
    )
    with Meter() as meter:
        call(x, x, x, grid=grid)
    assert 0 < sum(pairs) < x.shape[2] ** 2 / 10
    assert meter.largest < x.shape[2] ** 2 / 4  # a whole mask would take a byte for each pair
    assert torch.float64 not in meter.dtypes


X, BLOCKS = torch.ones(2, 4, 100, 8), torch.ones(2, 2, dtype=torch.bool)


@pytest.mark.parametrize(
    ("attend", "arguments", "said"),
    [
        (sliding, {"grid": (4, 5, 6)}, r"grid must have at most query's 100 tokens; got \(4, 5, 6\), of 120"),
        (sliding, {"grid": (4, 24)}, "grid must be 3 whole numbers, each 1 or more"),
        (sliding, {"tile": (0, 1, 1)}, "tile must be 3 whole numbers, each 1 or more"),
        (sliding, {"window": (1, 1.5, 1)}, "window must be 3 whole numbers"),
        (sliding, {"window": [(1, 1, 1)] * 3}, "one for each of the 4 heads; got 3"),
        (sliding, {"window": [(1, 1, 1)] * 3 + [(1, 0, 1)]}, r"window\[3\] must be 3 whole numbers"),
        (sliding, {"text_lengths": [4, 5]}, "text_lengths must be at most the 4 tokens after the grid"),
        (sliding, {"text_lengths": [4]}, "text_lengths must be 2 whole numbers"),
        (sliding, {"query": X[0]}, r"query must be \[batch, heads, tokens, head size\]"),
        (sliding, {"key": X[:, :, :99], "value": X[:, :, :99]}, "key must have query's 100 tokens"),
        (sliding, {"key": X[:, :3], "value": X[:, :3]}, "heads that divide its 4"),
        (sparse, {"sparsity": 1.5}, "sparsity must be a finite number from 0 to 1; got 1.5"),
        (sparse, {"top_k": 0}, "top_k must be a whole number, 1 or more; got 0"),
        (sparse, {"gate": X[:, :, :50]}, "gate must broadcast to"),
        (sparse, {"gate": X.half()}, "gate must be torch.float32"),
        (sparse.masked, {"block_mask": BLOCKS.float()}, "block_mask must be of bool"),
        (sparse.masked, {"block_mask": BLOCKS, "tile": (4, 4, 2)}, r"\[2, 4, 3, 3\]; got shape \[2, 2\]"),
        (sparse.masked, {"block_mask": BLOCKS, "grid": None, "block_size": 49}, r"\[2, 4, 3, 3\]; got shape"),
        (sparse.masked, {"block_mask": BLOCKS, "grid": None, "block_size": 0}, "block_size must be"),
        (sparse.masked, {"block_mask": BLOCKS, "block_size": 50}, "one of block_size and grid"),
        (sparse.mixture, {"chunk": (1, 1, 1, 1)}, "chunk must be 1, 2 or 3 whole numbers; got 4"),
        (sparse.mixture, {"chunk": 1, "threshold": 2}, "threshold must be a finite number from 0 to 1"),
        (
            sparse.mixture,
            {"chunk": 1, "top_k": 2, "threshold_type": "block"},
            "overall with top_k; got 'block'",
        ),
    ],
)
def test_a_bad_argument_is_named(attend, arguments, said):
    good = {"query": X, "key": X, "value": X, "grid": GRID} | (
        {"window": (1, 1, 1)} if attend is sliding else {}
    )
    with pytest.raises((ValueError, TypeError), match=said):
        attend(**good | arguments)


def test_huge_tiles_windows_and_counts_mean_everything(form):
    query, key, value = torch.randn(3, 1, 2, 96, 8)
    huge, expected = 10**30, reference.attend(query, key, value)[0]
    for result in (
        sliding(query, key, value, grid=GRID, tile=(1, huge, 2), window=(huge, 1, huge)),
        sparse(query, key, value, grid=GRID, top_k=huge),
        sparse.masked(query, key, value, torch.tensor(True), block_size=huge),
        sparse.mixture(query, key, value, grid=GRID, chunk=(1, huge, 2), top_k=huge),
    ):
        assert_near(result, expected, torch.float32)


@pytest.mark.slow
def test_the_kernels_and_the_pytorch_forms_agree_on_wans_video(monkeypatch):
    grid = (21, 30, 52)
    x = torch.randn(3, 1, 1, math.prod(grid), 128)
    x[0] *= 3
    calls = (
        lambda: sliding(*x, grid=grid, window=(1, 3, 3)),
        lambda: sparse(*x, grid=grid, gate=x[1]),
        lambda: sparse.mixture(*x, grid=grid, chunk=(3, 4), top_k=13),
        lambda: sparse.mixture(*x, grid=grid, chunk=(4, 6, 4), threshold=0.1, threshold_type="head_global"),
    )
    results = [call() for call in calls]
    monkeypatch.setattr(modes, "are_plain", lambda _: False)
    for call, result in zip(calls, results, strict=True):
        # Among millions of scores, a few are within rounding of a tie.
        assert ((call() - result).abs().amax(-1) < 1e-4).float().mean() > 0.995
