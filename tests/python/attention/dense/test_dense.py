"""native, flash and sage against the definition."""

import itertools
import json
import math
import random

import pytest
import torch

import attention_reference as reference
import stretto
from attention_reference import DTYPES, assert_near
from stretto.attention import get_backend, merge, scaled_dot_product_attention
from stretto.attention.dense import native

LENGTHS = (0, 1, 2, 7, 16, 33, 64, 100, 193, 300)
flash, sage = get_backend("flash", "cpu"), get_backend("sage", "cpu")


@pytest.fixture(autouse=True)
def _narrow_bands(monkeypatch):
    monkeypatch.setattr(native, "BAND_SCORES", 20_000)


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        print("seed", seed)
        yield random.Random(seed), DTYPES[seed % 3]


def draw_options(draw, heads):
    sometimes = {
        "is_causal": True,
        "scale": draw.choice([0.05, 0.11, -0.1, 0.0]),
        "window": (draw.choice([-1, 0, 5, 70, 2**40]), draw.choice([-1, 0, 3, 90])),
        "softcap": draw.choice([0.5, 4.0, 50.0]),
        "sinks": 3 * torch.randn(heads),
        "return_lse": True,
    }
    return {name: value for name, value in sometimes.items() if draw.random() < 0.35}


def draw_mask(draw, query, keys):
    full = (*query.shape[:3], keys)
    shape = [size if draw.random() < 0.7 else 1 for size in full][draw.choice([0, 0, 1, 2]) :]
    visible = torch.rand(shape) < draw.choice([0.05, 0.6, 0.97])
    visible[..., 1::5, :] = False
    if draw.random() < 0.3:
        visible[..., : draw.randint(0, keys)] = False  # whole blocks of keys, as with padding on the left
    kind = draw.choice([None, None, torch.bool, torch.bool, torch.float32, query.dtype])
    if kind is None:
        return None
    return reference.scattered(
        draw, visible if kind is torch.bool else torch.randn(shape).masked_fill(~visible, -math.inf).to(kind)
    )


def expect(query, key, value, mask, options):
    def some(*names):
        return {name: options[name] for name in names if name in options}

    visible = reference.band(query.shape[2], key.shape[2], **some("is_causal", "window", "align"))
    if mask is not None and mask.dtype is torch.bool:
        visible, mask = visible & mask, None
    return reference.attend(query, key, value, visible, bias=mask, **some("scale", "softcap", "sinks"))


def check(backend, result, expected, dtype, options, slack=0.0):
    output, lse = result if options.get("return_lse") else (result, None)
    if backend.lossy:
        # Each score errs by about 1% of the scores' deviation, which is about 3.
        assert (output.shape, output.dtype) == (expected[0].shape, dtype)
        assert (output.double() - expected[0]).norm() <= 0.05 * expected[0].norm() + 1e-3
        slack = 0.15
    assert_near(output, expected[0], dtype, slack)
    assert not output[expected[1] == -math.inf].any()
    if lse is not None:
        assert_near(lse, expected[1], torch.float32, slack)


@pytest.mark.parametrize("backend", [flash, sage], ids=["flash", "sage"])
def test_every_option_matches_the_definition(backend, form):
    for draw, dtype in cases(42 if backend.lossy else 84):
        query, key, value = reference.operands(draw, dtype, draw.randint(1, 2), *draw.choices(LENGTHS, k=2))
        if backend.lossy:
            key += (4 * torch.randn(key.shape[-1])).to(dtype)  # which smoothing removes from the scores
            query *= 0.5
        options = draw_options(draw, query.shape[1]) | {"align": draw.choice(["top_left", "bottom_right"])}
        mask = draw_mask(draw, query, key.shape[2])
        result = backend(query, key, value, mask, enable_gqa=True, **options)
        check(backend, result, expect(query, key, value, mask, options), dtype, options)


@pytest.mark.parametrize("backend", [flash, sage], ids=["flash", "sage"])
def test_packed_sequences_see_only_themselves(backend, form):
    for draw, dtype in cases(18 if backend.lossy else 36):
        count = draw.randint(0, 4)
        starts = [[0, *itertools.accumulate(draw.choices(LENGTHS[:-1], k=count))] for _ in range(2)]
        query, key, value = reference.operands(draw, dtype, 1, starts[0][-1], starts[1][-1], spread=2)
        options = draw_options(draw, query.shape[1])
        output, lse = reference.attend(query, key[:, :, :0], value[:, :, :0])
        for (a, b), (c, d) in zip(*map(itertools.pairwise, starts), strict=True):
            alone = query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]
            output[:, :, a:b], lse[:, :, a:b] = expect(*alone, None, options | {"align": "bottom_right"})
        given = [draw.choice([list, torch.tensor, torch.IntTensor])(each) for each in starts]
        result = backend.packed(*(each[0].transpose(0, 1) for each in (query, key, value)), *given, **options)
        rows = (result[0].transpose(0, 1)[None], result[1][None]) if "return_lse" in options else None
        check(backend, rows or result.transpose(0, 1)[None], (output, lse), dtype, options)


def test_large_logits_neither_overflow_nor_vanish(form):
    for draw, dtype in cases(18):
        query, key, value = reference.operands(draw, dtype, 1, 40, 700, spread=draw.choice([30, 300]))
        # Scores that climb or fall along the keys, and rows that lie far below zero.
        key *= torch.linspace(*draw.choice([(0.1, 2), (2, 0.1), (1, 1)]), 700)[:, None].to(dtype)
        mask = draw.choice([None, torch.tensor([[-3000.0], [0.0]]).repeat(20, 1)])
        options = {"return_lse": True, "is_causal": draw.random() < 0.5, "align": "bottom_right"}
        expected = expect(query, key, value, mask, options)
        result = flash(query, key, value, mask, enable_gqa=True, **options)
        rounding = 4 * 2**-23 * float(expected[1].abs().max())  # of the largest scores, in float32
        check(flash, result, expected, dtype, options, rounding)
        near = sage(query, key, value, mask, enable_gqa=True, **options)[0]
        assert near.abs().max() <= value.abs().max() * 1.01


def test_a_row_masked_with_the_lowest_number_gives_the_mean_as_in_pytorch(form):
    for dtype in DTYPES[:2]:
        query, key, value = torch.randn(3, 1, 2, 70, 16).to(dtype)
        mask = torch.zeros(70, 70, dtype=dtype)
        mask[3] = mask[:, 20:] = torch.finfo(dtype).min
        expected = reference.attend(query, key, value, bias=mask)[0]
        torch.testing.assert_close(expected[:, :, 3], value.double().mean(2))
        assert_near(flash(query, key, value, mask), expected, dtype)


def test_sage_keeps_its_cosine_under_large_key_offsets(form):
    query, key, value = torch.randn(3, 1, 2, 512, 128)
    key += 20 * torch.randn(2, 1, 128)
    exact = reference.attend(query, key, value)[0].flatten()
    assert torch.cosine_similarity(sage(query, key, value).double().flatten(), exact, 0) > 0.9995


def test_parts_merge_into_the_whole(form):
    for draw, dtype in cases(18):
        query, key, value = reference.operands(draw, dtype, 2, draw.choice(LENGTHS), 90)
        visible, sinks = (
            torch.rand(query.shape[2], 90) < 0.3,
            draw.choice([None, torch.randn(query.shape[1])]),
        )
        visible[::4] = False
        outputs, lses = [], []
        for a, b in itertools.pairwise([0, *sorted(draw.choices([0, 1, 40, 90], k=draw.randint(0, 3))), 90]):
            part = query, key[:, :, a:b], value[:, :, a:b], visible[:, a:b]
            output, lse = flash(*part, enable_gqa=True, sinks=None if lses else sinks, return_lse=True)
            outputs.append(
                reference.scattered(draw, output.masked_fill(lse[..., None] == -math.inf, math.nan))
            )
            lses.append(reference.scattered(draw, lse))
        expected = reference.attend(query, key, value, visible, sinks=sinks)
        check(flash, merge(outputs, lses), expected, dtype, {"return_lse": True})


def test_native_computes_float64_in_float64():
    backend = get_backend("native", "cpu")
    for draw, _ in cases(20):
        query, key, value = reference.operands(draw, torch.float64, 2, *draw.choices(LENGTHS[:-2], k=2))
        options, mask = draw_options(draw, query.shape[1]), draw_mask(draw, query, key.shape[2])
        result = backend(query, key, value, mask, enable_gqa=True, **options | {"return_lse": True})
        for each, expected in zip(result, expect(query, key, value, mask, options), strict=True):
            assert_near(each, expected, torch.float64)


def test_gradients_are_right_through_every_option_empty_rows_and_merging():
    visible = torch.rand(5, 6) < 0.7
    visible[1] = False

    def attend(query, key, value, sinks):
        options = {"enable_gqa": True, "window": (2, 1), "softcap": 2.0, "return_lse": True}
        call = get_backend("native", "cpu")
        first = call(query, key, value, visible, **options)
        output, lse = merge(*zip(first, call(query, value, key, visible, **options), strict=True))
        return output, lse.clamp(min=-50), *call(query, key, value, visible, sinks=sinks, **options)

    shapes = (1, 2, 5, 3), (1, 1, 6, 3), (1, 1, 6, 3), (2,)
    inputs = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_a_kernels_call_shows_in_a_profile(tmp_path):
    x = torch.randn(1, 2, 9, 16)
    with stretto.profile(tmp_path / "trace.json"):
        flash(x, x, x)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "kernel"] == ["attention"]


X = torch.ones(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"query": [1.0]}, "query must be a tensor; got list"),
        ({"query": X.double()}, r"flash attention cannot take this query: .* not torch\.float64"),
        ({"key": X.half()}, "key must be torch.float32 on cpu, as query is; got torch.float16"),
        ({"value": X.to("meta")}, "value must be torch.float32 on cpu, as query is; got .* on meta"),
        ({"key": X[..., :7]}, r"key must have query's head size, 8; got shape \[2, 4, 5, 7\]"),
        ({"value": X[:, :, :4]}, "value must have key's 5 tokens"),
        ({"key": X[:, :2], "value": X[:, :2]}, "with enable_gqa"),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, "heads that divide"),
        (
            {"attn_mask": torch.ones(5, 6) > 0},
            r"attn_mask must broadcast to .*\[2, 4, 5, 5\]; got shape \[5, 6\]",
        ),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 5)}, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(5, 5).long()}, "attn_mask must be of bool, float32 or query's dtype"),
        ({"window": 3}, "window must be 2 whole numbers, each -1 or more; got 3"),
        ({"window": (-2, 0)}, "window must be 2 whole numbers"),
        ({"softcap": -1}, "softcap must be a finite number, 0 or more; got -1"),
        ({"scale": math.nan}, "scale must be a finite number; got nan"),
        ({"scale": "1"}, "scale must be a number; got str"),
        ({"sinks": torch.ones(2)}, "sinks must be a float for each of the 4 heads"),
        ({"align": "left"}, "align must be 'top_left' or 'bottom_right'; got 'left'"),
    ],
)
def test_a_bad_argument_is_named(arguments, said):
    for attend in (flash, scaled_dot_product_attention)[: 1 if "query" in arguments else 2]:
        with pytest.raises((ValueError, TypeError), match=said):
            attend(**{"query": X, "key": X, "value": X} | arguments)


@pytest.mark.parametrize(
    ("queries", "keys", "said"),
    [
        ([0, 3, 6], [0, 2, 5], r"query_starts must rise from 0 to the 5 tokens; got \[0, 3, 6\]"),
        ([1, 3, 5], [0, 2, 5], "query_starts must rise from 0"),
        ([0, 3, 5], [0, 9, 5], "key_starts must rise from 0"),
        ([0, 3, 5], [0, -1, 5], "key_starts must be whole numbers, each 0 or more"),
        ([], [], "query_starts must rise from 0"),
        ([0, 3, 5], [0, 5], "key_starts must have query_starts' 3 entries; got 2"),
        (torch.tensor([0.0, 5.0]), [0, 5], "query_starts must be whole numbers"),
        (torch.tensor([[0, 5]]), [0, 5], "query_starts must be whole numbers"),
    ],
)
def test_bad_offsets_are_errors(queries, keys, said):
    x = torch.ones(5, 2, 8)
    with pytest.raises(ValueError, match=said):
        flash.packed(x, x, x, queries, keys)


@pytest.mark.parametrize(
    ("outputs", "lses", "said"),
    [
        ([], [], "as many, 1 or more; got 0 and 0"),
        ([X, X], [X[..., 0]], "as many, 1 or more; got 2 and 1"),
        ([X, X[:1]], [X[..., 0]] * 2, r"outputs\[1\] must be floats of shape \[2, 4, 5, 8\]"),
        ([X], [X[..., 0].mT], r"lses\[0\] must be floats of shape \[2, 4, 5\]"),
    ],
)
def test_merging_checks_its_parts(outputs, lses, said):
    with pytest.raises(ValueError, match=said):
        merge(outputs, lses)
