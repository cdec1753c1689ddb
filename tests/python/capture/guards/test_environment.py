"""What a forward reads outside its module is guarded, in libraries as in the user's code."""

import contextvars
import functools
import types

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from torch import nn
from torch.nn import functional

import stretto
from support import Block, Function, assert_all_native, assert_close, assert_matches_eager, recordings

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
OFFSET = 1.0


class Helper:
    def __init__(self):
        self.offset = OFFSET


def scaled(x, factor=1.0, *, shift=0.0):
    return x * factor + shift


@functools.cache
def settings():
    return types.SimpleNamespace(gain=1.0)


class Reader(Block):
    stage = "first"
    first_gain = 1.0

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.eval()

    def forward(self, x):
        from math import tau  # a name that no global shows

        x = scaled(functional.silu(self.norm(self.first(x)))) + Helper().offset + tau
        x = x * getattr(self, f"{self.stage}_gain") * getattr(self.first, "boost", 1) * settings().gain
        x = x * getattr(self.second.weight, "gain", 1) * (2 if self.second.weight.requires_grad else 3)
        return x.softmax(-1) * (1 + torch.are_deterministic_algorithms_enabled())


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


CHANGES = {
    "a library's function": lambda m, patch: patch.setattr(functional, "silu", torch.tanh),
    "a patch around it": lambda m, patch: patch.setattr(functional, "silu", doubled(functional.silu)),
    "what that calls": lambda m, patch: patch.setattr(torch, "layer_norm", lambda x, *_: x),
    "a tensor's method": lambda m, patch: patch.setattr(
        torch.Tensor, "softmax", doubled(torch.Tensor.softmax), raising=False
    ),
    "a tensor's operator": lambda m, patch: patch.setattr(
        torch.Tensor, "__add__", lambda a, b: a * b, raising=False
    ),
    "a library's class": lambda m, patch: patch.setattr(nn.Linear, "boost", 2, raising=False),
    "that class's base": lambda m, patch: patch.setattr(nn.Module, "boost", 2, raising=False),
    "a computed name": lambda m, patch: patch.setattr(Reader, "first_gain", 2.0),
    "code": lambda m, patch: patch.setattr(scaled, "__code__", (lambda x, a=0, *, shift: -x).__code__),
    "a library's code": lambda m, patch: patch.setattr(
        nn.Linear.forward, "__code__", (lambda _, x: x).__code__
    ),
    "a default": lambda m, patch: patch.setattr(scaled, "__defaults__", (2.0,)),
    "a keyword's default": lambda m, patch: patch.setattr(scaled, "__kwdefaults__", {"shift": X}),
    "a constructor's global": lambda m, patch: patch.setitem(globals(), "OFFSET", X[0, 0].item()),
    "an imported name": lambda m, patch: patch.setattr("math.tau", 1e7),
    "a memoised object": lambda m, patch: patch.setattr(settings(), "gain", 2.0),
    "a weight's attribute": lambda m, patch: setattr(m.second.weight, "gain", 2.0),
    "requires_grad": lambda m, patch: m.second.requires_grad_(False),
    "a setting": lambda m, patch: torch.use_deterministic_algorithms(True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_takes_effect(name, monkeypatch):
    module = stretto.compile(Reader(), strict=True)
    before = module(X)
    assert torch.equal(module(X), before) and recordings(module) == 1
    try:
        CHANGES[name](module, monkeypatch)
        assert_matches_eager(module, X)
    finally:
        torch.use_deterministic_algorithms(False)
    assert recordings(module) == 2


def test_undoing_a_patch_finds_the_old_recording(monkeypatch):
    module = stretto.compile(Reader(), strict=True)
    for _ in range(2):
        assert_matches_eager(module, X)
        with monkeypatch.context() as patch:
            patch.setattr(functional, "silu", torch.tanh)
            assert_matches_eager(module, X)
    assert recordings(module) == 2


def test_a_change_to_what_is_not_read_records_nothing(monkeypatch):
    module = stretto.compile(Block(), strict=True)
    module(X)
    monkeypatch.setattr(functional, "gelu", None)
    monkeypatch.setattr(nn.Linear, "unread", 1, raising=False)
    assert_matches_eager(module, X)
    assert recordings(module) == 1


def test_an_attribute_of_an_argument_is_guarded():
    module, x = stretto.compile(Function(lambda x: x * x.gain), strict=True), X.clone()
    for x.gain in (1.0, 2.0):
        assert_close(module(x), X * x.gain)


def test_a_context_variable_that_a_helper_reads_is_guarded(monkeypatch):
    variable = contextvars.ContextVar("gain", default=1.0)
    monkeypatch.setattr(nn.Linear, "gain", variable, raising=False)
    module = Block()
    module.forward = lambda x: x * module.first.gain.get()
    stretto.compile(module, strict=True)(X)
    variable.set(2.0)
    assert_close(module(X), 2 * X)


def test_a_counter_on_a_librarys_class_advances_once_a_call(monkeypatch):
    def count(x):
        nn.Linear.calls += 1
        return x * nn.Linear.calls

    monkeypatch.setattr(nn.Linear, "calls", 0, raising=False)
    module = stretto.compile(Function(count))
    for calls in range(1, 14):
        assert_close(module(X), X * calls)


def test_diffusers_attention_backend_is_honoured_inside_its_block(monkeypatch):
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, in_channels=8, num_layers=1, num_single_layers=0,
        axes_dims_rope=(2, 2, 4), joint_attention_dim=8, pooled_projection_dim=8,
    )  # fmt: skip
    args = (X[None], X[None], X[:1], torch.tensor([0.5]), X[:, :3], X[:, :3])
    backends = diffusers.models.attention_dispatch._AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, "_native_math", lambda value, **_: value)
    stretto.compile(model.eval(), strict=True)
    plain = model(*args).sample
    with attention_backend("_native_math"):
        assert_matches_eager(model, *args)
        assert not torch.allclose(model(*args).sample, plain)
    assert torch.equal(model(*args).sample, plain)
    assert recordings(model) == 2
    assert_all_native(model)


def test_the_shape_of_a_tensor_outside_the_module_is_guarded(monkeypatch):
    monkeypatch.setattr(nn.Linear, "table", torch.ones(2), raising=False)
    module = stretto.compile(Function(lambda x: x * len(nn.Linear.table)), strict=True)
    module(X)
    nn.Linear.table.resize_(3)
    assert_close(module(X), 3 * X)


def test_a_function_that_is_looked_up_by_a_computed_name_is_guarded(monkeypatch):
    module = stretto.compile(Function(lambda x, name: getattr(functional, name)(x)), strict=True)
    module(X, "gelu")
    monkeypatch.setattr(functional, "gelu", torch.tanh)
    assert_close(module(X, "gelu"), X.tanh())


def test_a_function_that_is_registered_later_is_dispatched_to():
    convert = functools.singledispatch(lambda x: x)
    module = stretto.compile(Function(lambda x: convert(x) + 1), strict=True)
    module(X)
    convert.register(torch.Tensor, lambda x: -x)
    assert_close(module(X), 1 - X)
