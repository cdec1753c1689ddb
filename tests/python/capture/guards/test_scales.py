"""A scale is an input where the graph can say so, and a guard everywhere else."""

import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

import stretto
from stretto.capture import cache
from support import Block, assert_matches_eager, reasons, recordings

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


class Reader(Block):
    """Also uses the scale of its LoRA in its own code."""

    def __init__(self, use):
        super().__init__()
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["first"], init_lora_weights=False), self)
        self.use = use

    def forward(self, x):
        return self.use(super().forward(x), self.first.scaling["default"])


def sweep(use, values):
    module = stretto.compile(Reader(use))
    for value in values:
        module.first.scaling["default"] = value
        assert_matches_eager(module, X)
        assert module.first.scaling["default"] is value
    return module


def test_products_serve_every_value_and_type_of_number():
    values = [0.5, 0.0, 1.0, -2, np.float64(0.3), np.float32(0.7), torch.tensor(1.5), math.nan]
    module = sweep(lambda y, s: (s * y + y * s).mul_(s) * torch.tensor([s, s])[1], values)
    # The scale goes into the adapter's weights before the sum, so an infinity may come out as NaN.
    module.first.scaling["default"] = math.inf
    assert not module(X).isfinite().any()
    assert (recordings(module), reasons(module)) == (1, "")


def test_a_comparison_needs_a_recording_for_each_answer():
    module = sweep(lambda y, s: y + 1 if s > 0.5 else y - 1 if s else y, [0.9, 0.1, 0.0, 0.2, 0.8, 0, 0.5])
    assert (recordings(module), reasons(module)) == (3, "")


USES = {
    "arithmetic": lambda y, s: y * (1 - s) + s * 2,
    "C code": lambda y, s: y * math.sqrt(s),
    "conversion": lambda y, s: y * float(s) + int(s * 10),
    "text": lambda y, s: y * len(f"{s:.3}{s!r}"),
    "a key": lambda y, s: y * {0.25: 2}.get(s, 3),
    "a method": lambda y, s: y * s.as_integer_ratio()[0],
    "a sum": lambda y, s: y + s,
    "a keyword": lambda y, s: torch.add(y, y, alpha=s),
    "float64": lambda y, s: (y.double() * s - y.double() * 0.1) * 1e9,
    "a half scalar": lambda y, s: y[0, 0].half() * 0 * s,
    "integers": lambda y, s: torch.arange(8) * s,
    "NumPy": lambda y, s: y * float(np.cos(s)),
    "a tensor": lambda y, s: y * torch.tensor(s) * torch.full((8,), s),
}


@pytest.mark.parametrize("name", USES)
def test_no_other_use_freezes_the_number(name):
    module = stretto.compile(Reader(USES[name]))
    module.second.weight.zero_()  # so that y is exact
    for value in (0.25, 0.1, 0.25, 0.75):
        module.first.scaling["default"] = value
        assert_matches_eager(module, X)


def test_a_guarded_number_that_keeps_changing_stops_recording():
    module = sweep(lambda y, s: y + s, [step / 7 for step in range(20)])
    assert "keep changing" in reasons(module)
    assert recordings(module) <= cache.MAX_VARIANTS + 3


def test_a_forward_that_changes_a_scale_does_so_once_a_call():
    class Fading(Reader):
        def forward(self, x):
            self.first.scaling["default"] /= 2
            return super().forward(x)

    module = stretto.compile(Fading(lambda y, s: y))
    for calls in (1, 2, 3):
        module(X)
        assert module.first.scaling == {"default": 4 / 2**calls}
