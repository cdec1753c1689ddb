"""Seeded property test: whatever changes after the first call, a compiled module gives what eager gives."""

import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import stretto
from support import eager, recordings

pytestmark = pytest.mark.usefixtures("no_grad")
BIAS = 0.1
OPTIONS = {"gains": [1.0]}


def squash(x, slope=1.0):
    return torch.tanh(x * slope) + BIAS


class Gain:
    def __init__(self):
        self.value = OPTIONS["gains"][0]


class Mixer(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)
        self.config = types.SimpleNamespace(scale=1.0)
        self.register_buffer("table", torch.randn(8))

    def forward(self, x):
        x = squash(self.inner(x)) * self.config.scale * Gain().value + self.offset + self.table
        return x * getattr(self.inner, "boost", 1.0) * getattr(self.table, "gain", 1.0)


class Attends(nn.Module):
    def forward(self, x):
        return x + functional.scaled_dot_product_attention(x, x, x)


LAYERS = [
    Mixer,
    Attends,
    nn.SiLU,
    nn.LeakyReLU,
    lambda: nn.Linear(8, 8),
    lambda: nn.LayerNorm(8),
    lambda: nn.Conv1d(4, 4, 3, padding=1),
    lambda: nn.Sequential(Mixer(), nn.Dropout(0.5)),
]


def scaled(function, k):
    return lambda *args, **kwargs: function(*args, **kwargs) * k


def change(model, rng, patch):
    """Changes one thing, and returns its name."""
    k, layer = rng.uniform(1.2, 2), rng.choice(list(model.modules())[1:])
    mixer = rng.choice([each for each in model.modules() if isinstance(each, Mixer)])
    function = rng.choice(["linear", "silu", "layer_norm", "scaled_dot_product_attention"])
    kind = type(layer)
    changes = {
        "values": lambda: rng.choice(list(model.parameters())).data.mul_(k),
        "parameter": lambda: setattr(mixer.inner, "weight", nn.Parameter(torch.randn(8, 8) / 3)),
        "buffer": lambda: setattr(mixer, "table", torch.randn(8)),
        "tensor's attribute": lambda: setattr(mixer.table, "gain", k),
        "attribute": lambda: setattr(mixer, "offset", k),
        "nested attribute": lambda: setattr(mixer.config, "scale", k),
        "layer": lambda: model.__setitem__(rng.randrange(1, len(model)), rng.choice(LAYERS)().eval()),
        "class of a layer": lambda: setattr(
            mixer.inner, "__class__", type("Twice", (nn.Linear,), {"boost": k})
        ),
        "class attribute": lambda: patch.setattr(Mixer, "offset", k),
        "library's class attribute": lambda: patch.setattr(nn.Linear, "boost", k, raising=False),
        "class's forward": lambda: patch.setattr(kind, "forward", scaled(kind.forward, k)),
        "library's method": lambda: patch.setattr(
            nn.Conv1d, "_conv_forward", scaled(nn.Conv1d._conv_forward, k)
        ),
        "library's function": lambda: patch.setattr(
            functional, function, scaled(getattr(functional, function), k)
        ),
        "layer's forward": lambda: setattr(layer, "forward", scaled(layer.forward, k)),
        "model's forward": lambda: setattr(model, "forward", lambda x: nn.Sequential.forward(model, x) * k),
        "code": lambda: patch.setattr(squash, "__code__", (lambda x, slope: x.sin() * slope).__code__),
        "default": lambda: patch.setattr(squash, "__defaults__", (k,)),
        "global": lambda: patch.setitem(globals(), "BIAS", k),
        "global's item": lambda: patch.setitem(OPTIONS, "gains", [k]),
        "hook": lambda: layer.register_forward_hook(lambda _, args, out: out * k),
        "pre-hook": lambda: layer.register_forward_pre_hook(lambda _, args: (args[0] * k,)),
        "mode": lambda: layer.train(not layer.training),
        "undoing": patch.undo,
    }
    name = rng.choice(list(changes))
    changes[name]()
    return name


@pytest.mark.parametrize("seed", range(60))
def test_a_compiled_module_follows_every_change(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(Mixer(), *(rng.choice(LAYERS)() for _ in range(4))).eval()
    x, history = torch.randn(2, 4, 8), []
    stretto.compile(model)(x)
    assert recordings(model) == 1
    for _ in range(5):
        history.append(change(model, rng, monkeypatch))
        target = copy.copy(model) if rng.random() < 0.1 else model
        for _ in range(2):
            torch.manual_seed(0)
            actual = target(x)
            torch.manual_seed(0)
            expected = eager(target, x)
            assert (actual - expected).norm() <= 1e-4 * expected.norm(), history
