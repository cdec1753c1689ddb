"""Guards: what makes a new recording, and what must not."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from stretto.capture import cache
from stretto.capture.guards import snapshot
from support import (
    Block,
    Function,
    assert_all_native,
    assert_close,
    assert_matches_eager,
    reasons,
    recordings,
)

pytestmark = pytest.mark.usefixtures("no_grad")
GAIN = 1.0


def gain():
    return GAIN


class Stateful(Block):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.table = {"scales": [1.0]}
        self.config = SimpleNamespace(scale=1.0)
        self.array = np.ones(8, dtype=np.float32)
        self.plain = torch.ones(8)
        self.activation = torch.relu

    def forward(self, x):
        x = self.activation(self.first(x)) * self.scale * self.table["scales"][0] * self.config.scale
        return self.second(x * torch.from_numpy(self.array) * self.plain) * gain() + self.shift()

    def shift(self):
        return self.offset + getattr(self, "extra", 0)


STATE_CHANGES = {
    "attribute": lambda m, patch: setattr(m, "scale", 2.0),
    "new attribute": lambda m, patch: setattr(m, "extra", 2.0),
    "nested container": lambda m, patch: m.table["scales"].__setitem__(0, 2.0),
    "plain object": lambda m, patch: setattr(m.config, "scale", 2.0),
    "array": lambda m, patch: m.array.fill(2),
    "function": lambda m, patch: setattr(m, "activation", torch.tanh),
    "child": lambda m, patch: setattr(m, "second", nn.Tanh().eval()),
    "class": lambda m, patch: setattr(m.first, "__class__", nn.Identity),
    "removed bias": lambda m, patch: setattr(m.first, "bias", None),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 2.0),
    "class attribute": lambda m, patch: patch.setattr(Stateful, "offset", 2.0),
    "method": lambda m, patch: patch.setattr(Stateful, "shift", lambda self: 5),
    "library forward": lambda m, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x * self.bias),
}

WEIGHT_CHANGES = {
    "in place": lambda m: m.first.weight.mul_(2),
    "through data": lambda m: m.first.weight.data.add_(0.5),
    "new data": lambda m: setattr(m.first.weight, "data", torch.randn(8, 8)),
    "new parameter": lambda m: setattr(m.first, "weight", nn.Parameter(torch.randn(8, 8))),
    "swapped": lambda m: torch.utils.swap_tensors(m.first.weight, nn.Parameter(torch.randn(8, 8))),
    "loaded": lambda m: m.load_state_dict(Stateful().state_dict()),
    "assigned": lambda m: m.load_state_dict(Stateful().state_dict(), assign=True),
    "equal child": lambda m: setattr(m, "first", nn.Linear(8, 8).eval()),
    "plain tensor": lambda m: setattr(m, "plain", torch.randn(8)),
    "round trip": lambda m: m.bfloat16().float(),
}


def check_change(change):
    module = stretto.compile(Stateful(), strict=True)
    x = torch.randn(3, 8)
    before = module(x)
    change(module)
    assert not torch.equal(module(x), before)
    assert_matches_eager(module, x)
    return recordings(module)


@pytest.mark.parametrize("name", STATE_CHANGES)
def test_changed_python_state_records_again(name, monkeypatch):
    assert check_change(lambda module: STATE_CHANGES[name](module, monkeypatch)) == 2


@pytest.mark.parametrize("name", WEIGHT_CHANGES)
def test_changed_weights_take_effect_without_recording(name):
    assert check_change(WEIGHT_CHANGES[name]) == 1


def test_a_closure_cell_is_guarded_and_an_old_value_reuses_its_recording():
    factor = 2
    module = stretto.compile(Function(lambda x: x * factor), strict=True)
    for value in (2, 3, 2):
        factor = value
        assert module(torch.ones(1)).item() == value
    assert recordings(module) == 2


def test_untying_weights_records_again():
    module = Block()
    module.second.weight = module.first.weight
    stretto.compile(module, strict=True)(torch.randn(2, 8))
    module.second.weight = nn.Parameter(torch.randn(8, 8))
    assert_matches_eager(module, torch.randn(2, 8))


def test_a_replaced_weight_is_freed_by_the_next_call():
    module = stretto.compile(Block())
    hook = module.first.register_forward_hook(lambda *_: None)
    module(torch.randn(2, 8))
    hook.remove()
    old = weakref.ref(module.first.weight)
    module.first.weight = nn.Parameter(torch.randn(8, 8))
    module(torch.randn(2, 8))
    gc.collect()
    assert old() is None


def test_arguments_are_not_kept():
    module = stretto.compile(Block())
    x = torch.randn(2, 8)
    module(x)
    argument = weakref.ref(x)
    del x
    gc.collect()
    assert argument() is None


def test_new_shapes_strides_and_dtypes_just_work():
    module = stretto.compile(Function(lambda x: x.reshape(-1)[1:] * 2), strict=True)
    x = torch.randn(4, 4)
    inputs = [x, x.t(), x[:2], x[:, ::2], x[:1].expand(4, 4), x.long()]
    for each in inputs * 2:
        assert_matches_eager(module, each)
    assert recordings(module) == len(inputs)


def test_numbers_differ_by_type_and_sign():
    module = stretto.compile(
        Function(lambda x, n: 1 / (x * n) if isinstance(n, float) else x * n), strict=True
    )
    for number in (1, 1.0, True, 0.0, -0.0):
        assert_matches_eager(module, torch.tensor([True]), number)


def test_which_tensors_are_the_same_is_guarded():
    module = Function(lambda a, b, c: a - b + c)
    module.weight = torch.randn(3)
    stretto.compile(module, strict=True)
    x, y, z = torch.randn(3, 3)
    for args in [(x, x, y), (x, y, y), (x, y, module.weight), (x, y, z)]:
        assert_matches_eager(module, *args)


def test_tensors_in_nested_arguments_are_inputs():
    module = stretto.compile(Function(lambda x, extra: x + extra["items"][0].value), strict=True)
    for _ in range(2):
        assert_matches_eager(module, torch.randn(3), extra={"items": [SimpleNamespace(value=torch.randn(3))]})
    assert recordings(module) == 1


def test_the_default_dtype_is_guarded():
    module = stretto.compile(Function(lambda x: x / 3))
    assert module(torch.tensor([1])).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert module(torch.tensor([1])).item() == 1 / 3
    finally:
        torch.set_default_dtype(torch.float32)


class Scaled(Block):
    def forward(self, x, scale):
        return super().forward(x) * scale


def test_a_number_that_keeps_changing_stops_recording_until_it_settles():
    module = stretto.compile(Scaled())
    x = torch.randn(2, 8)
    for step in range(30):
        assert_matches_eager(module, x, step / 7)
    assert recordings(module) == cache.MAX_VARIANTS + 2  # and one for each child
    assert "keep changing" in reasons(module)
    for _ in range(10):
        assert_matches_eager(module, x, 100.0)
    assert stretto.explain(module).fallbacks[0].calls == 30 - cache.MAX_VARIANTS + cache.REPEATS - 1


def test_the_cache_is_bounded_and_sizes_never_stop_recording():
    module = stretto.compile(Function(torch.neg))
    sizes = range(1, cache.MAX_RECORDINGS + 2)
    for size in (*sizes, sizes[-1], sizes[0]):
        assert_close(module(torch.ones(size)), -torch.ones(size))
    assert recordings(module) == len(sizes) + 1
    assert_all_native(module)


def test_hidden_state_is_not_frozen():
    numbers = iter(range(5))
    module = stretto.compile(Function(lambda x: x * next(numbers)))
    assert [module(torch.ones(1)).item() for _ in range(3)] == [0, 1, 2]
    assert "cannot be guarded" in reasons(module)


def test_state_beyond_the_limit_runs_in_python(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_VALUES", 1000)
    module = Block()
    module.history = list(range(1000))
    assert_matches_eager(stretto.compile(module), torch.randn(2, 8))
    assert "more than 1,000 values" in reasons(module)


def test_whether_gradients_are_enabled_is_guarded():
    module = stretto.compile(Function(lambda x: x * (1 + torch.is_grad_enabled())), strict=True)
    assert module(torch.ones(1)).item() == 1
    with torch.enable_grad():
        assert module(torch.ones(1)).item() == 2


def test_a_renamed_key_is_noticed():
    table = {"gain": 2}
    module = stretto.compile(Function(lambda x: x * table.get("gain", 1)), strict=True)
    module(torch.ones(1))
    table["other"] = table.pop("gain")
    assert module(torch.ones(1)).item() == 1
