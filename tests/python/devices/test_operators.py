"""The CPU's operator cases and random modules, on devices. A third call is a graph's replay."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import stretto
from operator_cases import NATIVE, OPAQUE
from random_modules import build
from stretto.base import devices
from stretto.runtime import accelerator
from support import Function, reasons, replays

pytestmark = pytest.mark.device
CASES = NATIVE | {f"opaque {name}": (function, *args) for name, (function, _, *args) in OPAQUE.items()}
# Of the largest value. Unlike the CPU's kernels, a device rounds half types between steps, as eager does.
FLOORS = {torch.float32: 3e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def moved(tree, device):
    return tree_map(lambda t: devices.moved(t, device) if torch.is_tensor(t) else t, tree)


def ran_in_python(module):
    return any(each.detail == "Python forward" for each in stretto.explain(module).operations)


def test_every_operator_matches_eager(any_device, monkeypatch):
    monkeypatch.setattr(accelerator, "MIN_CAPTURED_STEPS", 0)
    recorded = 0
    for name, (function, *args) in CASES.items():
        try:
            args = moved(args, any_device)
            expected = function(*args)
        except (TypeError, RuntimeError):  # float64, or a tensor of the CPU's inside the function
            continue
        module = stretto.compile(Function(function))
        for _ in range(3):
            result = module(*args)
            assert [t.device for t in tree_leaves(result)] == [t.device for t in tree_leaves(expected)], name
            torch.testing.assert_close(
                *moved((result, expected), devices.CPU),
                rtol=2e-5,
                atol=2e-5,
                equal_nan=True,
                msg=f"{name}: {{}}".format,
            )
        assert not ran_in_python(module), f"{name}: {reasons(module)}"
        assert "capturing failed" not in reasons(module), f"{name}: {reasons(module)}"
        recorded += 1
    assert recorded > 0.9 * len(CASES)


def error(result, exact):
    return ((result.cpu().double() - exact).abs().max() / exact.abs().max().clamp(min=1)).item()


def check(seed, device):
    """Gives the compiled module, or None if the device cannot run it at all."""
    reference, x = build(seed)
    module, plain = (copy.deepcopy(reference).to(device) for _ in range(2))
    about = f"seed {seed}, {x.dtype} of shape {list(x.shape)} and strides {x.stride()}:\n{module}"
    stretto.compile(module)
    for _ in range(3):
        argument = devices.moved(x, device)
        try:
            expected = plain(argument.clone())
        except TypeError:  # float64
            return None
        exact = copy.deepcopy(reference).double()(x.double())
        for result, theirs, truth in zip(module(argument), expected, exact, strict=True):
            assert (result.shape, result.dtype, result.device) == (
                theirs.shape,
                theirs.dtype,
                theirs.device,
            ), about
            assert error(result, truth) <= FLOORS[x.dtype] + 4 * error(theirs, truth), about
        assert torch.equal(argument.cpu(), x), about
        x = torch.randn_like(x)
        for source, *copies in zip(
            reference.parameters(), module.parameters(), plain.parameters(), strict=True
        ):
            source.mul_(0.75)
            for each in copies:
                each.data.copy_(source)
    assert not ran_in_python(module), f"{reasons(module)}\n{about}"
    assert "capturing failed" not in reasons(module), f"{reasons(module)}\n{about}"
    return module


def test_random_modules_match_eager(any_device):
    modules = [each for seed in range(40) if (each := check(seed, any_device)) is not None]
    assert len(modules) > 30
    assert any_device == devices.CPU or sum(replays(each) == 2 for each in modules) > 10


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1600, 200))
def test_many_random_modules_match_eager(device, first):
    assert sum(check(seed, device) is not None for seed in range(first, first + 200)) > 150
