"""Random modules, compiled, against eager. A failure prints the module; `build(seed)` makes it again."""

import copy

import pytest
import torch

import stretto
from random_modules import build
from support import reasons

pytestmark = pytest.mark.usefixtures("no_grad")

# Of the largest value. float32 allows for Winograd's transforms, and the half types for one rounding.
FLOORS = {torch.float32: 3e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# Rounding errors are random, so ours may exceed eager's by a factor and still be of the same kind.
FACTOR = 4


def error(result, exact):
    return ((result.double() - exact).abs().max() / exact.abs().max().clamp(min=1)).item()


def check(seed):
    module, x = build(seed)
    plain = copy.deepcopy(module)
    stretto.compile(module)
    about = f"seed {seed}, {x.dtype} of shape {list(x.shape)} and strides {x.stride()}:\n{module}"
    for _ in range(2):
        exact = copy.deepcopy(plain).double()(x.double())
        argument = x.clone()
        results = module(argument)
        assert torch.equal(argument, x), about
        for result, expected, truth in zip(results, plain(x), exact, strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), about
            assert error(result, truth) <= FLOORS[x.dtype] + FACTOR * error(expected, truth), about
        # The second call replays the recording on other values.
        x = torch.randn_like(x)
        for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
            ours.data.copy_(theirs.mul_(0.75))
    report = stretto.explain(module)
    assert not any(each.detail == "Python forward" for each in report.operations), (
        f"{reasons(module)}\n{about}"
    )
    assert report.recordings == 1, about
    return report


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_modules_match_eager(first):
    shares = [check(seed).native_fraction for seed in range(first, first + 20)]
    assert sum(shares) / len(shares) > 0.7  # or PyTorch would be compared with itself


@pytest.mark.parametrize("seed", [2544, 3596])
def test_a_norm_finds_no_rounding_to_magnify_in_outputs_that_see_only_padding(seed):
    assert any(max(getattr(each, "padding", None) or [0]) == 3 for each in build(seed)[0].layers)
    check(seed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_short_reduction_is_held_as_precisely_as_its_operand(reduce, dtype):
    class Centre(torch.nn.Module):
        def forward(self, x):
            x = x + x.tanh() * x
            return x - reduce(x, -1, keepdim=True)

    module = stretto.compile(Centre(), strict=True)
    assert not module(torch.randn(5, 7, 1).to(dtype)).any()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 5000, 200))
def test_many_random_modules_match_eager(first):
    for seed in range(first, first + 200):
        check(seed)
