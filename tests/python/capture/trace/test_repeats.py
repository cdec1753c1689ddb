"""A call that looks like an earlier one is recorded from that one's nodes, and must still be its own."""

import pytest
import torch
from torch.nn import functional

from support import Function, assert_close, assert_recorded_whole, compile_on

pytestmark = pytest.mark.usefixtures("no_grad")


def written_later(a, b):
    x, y = a * 2, b * 2
    first, second = x.transpose(0, 1)[1:], y.transpose(0, 1)[1:]
    second += 1
    return x, y, first * 3, second * 3


def in_place(a, b):
    x, y = a + 1, b + 1
    return functional.silu(x, inplace=True), functional.silu(y, inplace=True), x, y


def under_autocast(a, b):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        narrow = functional.linear(a, b)
    return narrow * 0, functional.linear(a, b)


PROGRAMS = {
    "one tensor twice, then two": lambda a, b: (a - a, a - b, b - b, b - a),
    "two tensors, then one twice": lambda a, b: (a * b, a * a, a * a.view(4, 4)),
    "numbers that compare equal": lambda a, b: (
        [(a > 0) * n for n in (1, 1.0, True)] + [1 / (a * z) for z in (0.0, -0.0)]
    ),
    "strides": lambda a, b: (a.reshape(-1), b.t().reshape(-1), a.t().reshape(-1), b.reshape(-1)),
    "offsets": lambda a, b: [part[1:] for part in (a + b).chunk(2)],
    "constants": lambda a, b: (
        a + torch.ones(4, 4),
        a + b,
        a + torch.zeros(4, 4),
        torch.eye(4) + torch.eye(4),
    ),
    "keywords": lambda a, b: (a.clamp(min=0), a.clamp(max=0), a.add(b, alpha=2), a.add(b, alpha=3)),
    "an argument as the result": lambda a, b: (a.float(), b.float(), a.clone(), b.clone()),
    "draws": lambda a, b: (functional.dropout(a), functional.dropout(a)),
    "written later": written_later,
    "in place": in_place,
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_that_look_alike_stay_apart(name, native):
    a, b = torch.randn(2, 4, 4)
    module = compile_on(Function(PROGRAMS[name]), native)
    results = []
    for run in (module, PROGRAMS[name]):
        torch.manual_seed(1)
        results.append(run(a, b))
    assert_close(*results)
    assert [t.stride() for t in results[0]] == [t.stride() for t in results[1]]
    assert_recorded_whole(module)
