"""Where rounding decides something, the result is eager's: in half types, in Winograd and in long sums."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import stretto
from support import Function, eager, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
HALVES = [torch.bfloat16, torch.float16]

# Each is rounded once in eager, from the same float32 arithmetic as ours.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: a * 1.7,
    lambda a, b: a + 0.3,
    lambda a, b: 0.7 - a,
    lambda a, b: (a.float() * b).to(a.dtype),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: a.clamp(-0.9, 1.1),
    lambda a, b: a - a.amax(-1, keepdim=True),
    lambda a, b: torch.cat([a[:, 7:], b[:, :7]], 1),
    lambda a, b: torch.where(a > b, a, b * 3),
    lambda a, b: a.masked_fill(b <= 0.3, 2),
    lambda a, b: (a * 4).floor() + b,
]
DECISIONS = [
    lambda a, b: a < b,
    lambda a, b: a == b,
    lambda a, b: a >= 0.3,
    lambda a, b: a == a.amax(-1, keepdim=True),
    lambda a, b: a >= a.topk(3).values[:, -1:],
    lambda a, b: a.float() > b.float().flip(0),
    lambda a, b: a.argmax(-1),
    lambda a, b: a.min(0).indices,
    lambda a, b: a.sort(stable=True).indices,
    lambda a, b: (a.clamp(-9, 9) * 10).long(),
]


@pytest.mark.parametrize("seed", range(120))
def test_a_random_half_precision_program_decides_as_eager_does(seed):
    rng = random.Random(seed)
    steps = [
        (rng.choice(STEPS), rng.randrange(2 + i), rng.randrange(2 + i)) for i in range(rng.randint(2, 7))
    ]
    questions = [(rng.choice(DECISIONS), -rng.randint(1, 2), -rng.randint(1, 4)) for _ in range(2)]

    def program(*inputs):
        values = list(inputs)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return [decide(values[a], values[b]) for decide, a, b in questions]

    torch.manual_seed(seed)
    inputs = torch.randn(2, 61, 37).to(HALVES[seed % 3 == 0]).unbind()
    module = stretto.compile(Function(program))
    torch.testing.assert_close(module(*inputs), program(*inputs), rtol=0, atol=0)
    assert stretto.explain(module).recordings == 1


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [64, 9000], ids=["our maximum", "PyTorch's"])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_reader_of_a_product_sees_the_same_number(dtype, rows, autocast):
    def gate(x):
        h = layer(x)
        top = h.amax(-1, keepdim=True)
        return h.masked_fill(h < top, -torch.inf).softmax(-1), (h.float() - top.float()).amax(-1)

    layer, x = nn.Linear(64, 8), torch.randn(rows, 64)
    if not autocast:
        layer, x = layer.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        weights, gaps = stretto.compile(Function(gate))(x)
    assert not weights.isnan().any() and not gaps.any()


def test_what_a_product_reads_is_rounded_if_its_result_is_compared():
    def signs(x):
        return functional.linear(x * 1.7, weight) > 0

    x, weight = torch.randn(5000, 8).bfloat16(), torch.randn(8, 8).bfloat16()
    assert torch.equal(stretto.compile(Function(signs))(x), signs(x))


def test_a_returned_value_is_the_one_that_was_read():
    module = stretto.compile(Function(lambda x: (h := x * 1.7, h.float())), strict=True)
    half, wide = module(torch.randn(9, 9).bfloat16())
    assert torch.equal(half.float(), wide)


@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 3, 5)])
def test_timesteps_of_any_shape_keep_eagers_rounding(shape):
    def embed(t):
        return (((t * 10) * 100).float()[..., None] * torch.logspace(0, -3, 32)).cos()

    t = torch.rand(shape).bfloat16()
    assert relative_error(stretto.compile(Function(embed))(t), embed(t)) < 1e-5


def convolution(x, weight, precision="exact"):
    convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
    padding = [side // 2 for side in weight.shape[2:]]
    module = stretto.compile(Function(lambda x: convolve(x, weight, padding=padding)), precision=precision)
    result = module(x)
    if "winograd" not in " ".join(each.detail for each in stretto.explain(module).operations):
        pytest.skip("this CPU prefers the direct product here")
    return result.double(), convolve(x.double(), weight.double(), padding=padding)


@pytest.mark.parametrize("filters", [torch.ones, lambda *shape: torch.randint(-90, 90, shape).float()])
def test_a_convolution_counts_exactly(filters):
    assert torch.equal(*convolution((torch.rand(1, 64, 45, 51) < 0.5).float(), filters(64, 64, 3, 3)))


def test_a_huge_channel_stays_out_of_the_outputs_whose_filters_ignore_it():
    x, weight = torch.randn(1, 64, 45, 51), torch.randn(64, 64, 3, 3)
    weight[:16, 32:] = weight[16:, 32:, 1:] = weight[16:, 32:, :, 1:] = 0
    x[0, 40, 20, 20] = 1e9
    actual, expected = convolution(x, weight)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("odd", [0.0, 1e5, 1e12, torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((2, 64, 45, 51), (3, 3)),
        ((1, 256, 15, 17), (3, 3)),
        ((1, 64, 5, 21, 23), (3, 3, 3)),
        ((1, 128, 13, 15, 17), (3, 1, 1)),
    ],
    ids=["many tiles", "few tiles", "video", "time"],
)
def test_a_hole_or_an_outlier_touches_only_the_outputs_that_read_it(odd, shape, taps):
    x, weight = torch.randn(shape), torch.randn(shape[1], shape[1], *taps)
    if odd == 0:
        x[-1, :, 3:10, ..., 4:13] = 0
    else:
        x[-1, 5, 4, ..., 9] = odd
    actual, expected = convolution(x, weight)
    assert torch.equal(actual.isfinite(), expected.isfinite())
    errors, sizes = (each.nan_to_num(0, 0, 0).norm(dim=1) for each in (actual - expected, expected))
    assert (errors <= 1e-4 * sizes).all()


@pytest.mark.parametrize("product", [torch.dot, torch.matmul, torch.inner])
def test_a_long_dot_product_is_as_accurate_as_eagers(product):
    a, b = torch.rand(2, 1 << 23) + 1
    true = a.double() @ b.double()
    error = relative_error(stretto.compile(Function(product))(a, b).double(), true)
    assert error <= max(relative_error(product(a, b).double(), true), 1e-6)


def test_written_out_attention_is_undefined_where_eagers_is():
    module = stretto.compile(Function(lambda q, mask: (q @ q.mT * 0.25 + mask).softmax(-1) @ q), strict=True)
    q, mask = torch.randn(2, 20, 16), torch.zeros(20, 20)
    mask[3], mask[5, 1:] = -torch.inf, -torch.inf
    torch.testing.assert_close(module(q, mask), eager(module, q, mask), equal_nan=True)
    assert "attention" in {each.name for each in stretto.explain(module).operations}
