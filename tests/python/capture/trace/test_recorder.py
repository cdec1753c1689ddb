"""Python that a recording cannot hold still runs on every call, with the module's children compiled."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from support import Block, Function, assert_close, assert_matches_eager, compile_on, reasons, recordings

pytestmark = pytest.mark.usefixtures("no_grad")


class Around(Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.second(self.function(self, self.first(x)))


def swallowing(module, x):
    try:
        return x * x.sum().item()
    except BaseException:
        return x


READS = {
    "item": lambda _, x: x * x.sum().item(),
    "bool": lambda _, x: x + 1 if x.sum() > 0 else x - 1,
    "tolist": lambda _, x: x * x[0].tolist()[0],
    "numpy": lambda _, x: x + torch.from_numpy(np.tanh(x.numpy())),
    "format": lambda _, x: x * len(f"{x}"),
    "equal": lambda _, x: x * torch.equal(x, x),
    "a weight's item": lambda m, x: x * m.first.bias[0].item(),
    "a weight's tolist": lambda m, x: x * m.first.bias.tolist()[0],
    "a weight's address": lambda m, x: x * (m.first.bias.data_ptr() != 0),
    "a tensor of tensors": lambda m, x: x * torch.tensor([m.first.bias[0]]),
    "a mask": lambda _, x: x * x[x > 0].mean(),
    "a swallowed read": swallowing,
}


@pytest.mark.parametrize("name", READS)
def test_reading_values_splits_the_module(name):
    module = stretto.compile(Around(READS[name]))
    for sign in (1, -1):
        module.first.bias.data.fill_(sign * 0.7)
        assert_matches_eager(module, torch.randn(4, 8))
    report = stretto.explain(module)
    assert [(f.name, f.calls) for f in report.fallbacks] == [("Around", 2)]
    assert report.recordings == 2
    assert 0.8 < report.native_fraction < 1


@pytest.mark.parametrize("shift", [lambda cuts: cuts, lambda cuts: cuts + 1], ids=["argument", "computed"])
def test_an_operator_that_reads_values_in_its_cpp_definition_sees_those_of_each_call(shift):
    module = stretto.compile(Function(lambda x, cuts: x.tensor_split(shift(cuts))))
    for cuts in ([1, 4], [2, 3]):
        assert_matches_eager(module, torch.randn(8), torch.tensor(cuts))


def test_reading_a_constant_does_not_split():
    module = stretto.compile(Function(lambda x: x * torch.tensor(4.0).sqrt().item()), strict=True)
    assert module(torch.ones(1)).item() == 2


def test_a_counter_advances_once_a_call():
    def count(module, x):
        module.calls += 1
        return x * module.calls

    module = Around(count)
    module.calls = 0
    stretto.compile(module)
    x = torch.randn(2, 8)
    for calls in range(1, 15):
        assert_close(module(x), module.second(module.first(x) * calls))
        assert module.calls == calls
    assert "changes the module's Python state" in reasons(module)


def test_a_list_in_a_closure_or_an_argument_gets_real_tensors():
    kept, given = [], []
    x = torch.randn(3)
    stretto.compile(Function(lambda x: kept.append(x + 1)))(x)
    stretto.compile(Function(lambda x, out: out.append(x + 1)))(x, given)
    assert_close([kept, given], [[x + 1], [x + 1]])


def test_a_table_made_on_the_first_call_is_compiled_on_the_second():
    def cached(module, x):
        if not hasattr(module, "table"):
            module.table = torch.arange(8.0)
        return x + module.table

    module = stretto.compile(Around(cached))
    for _ in range(3):
        assert_matches_eager(module, torch.randn(2, 8))
    assert [fallback.calls for fallback in stretto.explain(module).fallbacks] == [1]


def test_no_fake_tensor_stays_in_an_lru_cache():
    table = functools.lru_cache(lambda size: torch.arange(size) * 2.0)
    module = stretto.compile(Function(lambda x: x + table(3)))
    assert module(torch.ones(3)).tolist() == [1, 3, 5]
    assert type(table(3)) is torch.Tensor


def test_writes_to_buffers_happen_once_a_call():
    module = Around(lambda m, x: x + m.steps.add_(1))
    module.register_buffer("steps", torch.zeros(()))
    stretto.compile(module)
    for _ in range(3):
        module(torch.randn(2, 8))
    assert module.steps == 3
    assert "writes to steps" in reasons(module)


def test_a_child_in_training_mode_updates_its_statistics():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    module[1].train()
    x = torch.randn(4, 8)
    stretto.compile(module)(x)
    assert module[1].num_batches_tracked == 1
    assert_close(module[1].running_mean, 0.1 * module[0](x).mean(0))


def test_assigning_to_data_is_not_lost():
    def halve(module, x):
        module.second.bias.data = module.second.bias / 2
        return x

    module = stretto.compile(Around(halve))
    before = module.second.bias.clone()
    module(torch.randn(2, 8))
    assert torch.equal(module.second.bias, before / 2)


@pytest.mark.parametrize(("seed", "draw"), [(random.seed, random.random), (np.random.seed, np.random.rand)])
def test_python_and_numpy_generators_advance_as_in_eager(seed, draw):
    seed(1)
    expected = [draw() for _ in range(3)]
    seed(1)
    library = random if draw is random.random else np.random
    module = stretto.compile(Function(lambda x: x * library.random()))
    assert [module(torch.ones(1, dtype=torch.float64)).item() for _ in range(3)] == expected


def test_random_operators_draw_what_eager_draws(native):
    def function(x, generator):
        x = x + torch.randn(x.shape, generator=generator) + torch.randn_like(x.mT).mT
        torch.rand(3)
        return nn.functional.dropout(x.mT * 2, 0.5) + torch.empty(5, 6).normal_(generator=generator)

    module = compile_on(Function(function), native)
    x = torch.randn(6, 5)
    for seed in range(3):
        results = []
        for run in (function, module):
            torch.manual_seed(seed)
            generator = torch.Generator().manual_seed(seed + 10)
            results.append((run(x, generator), torch.rand(1), torch.rand(1, generator=generator)))
        assert_close(*results)
    assert recordings(module) == 1


def test_seeding_inside_forward_happens_on_every_call():
    def function():
        torch.manual_seed(3)
        return torch.randn(4)

    module = stretto.compile(Function(function))
    assert torch.equal(module(), module())


def test_embedding_bags_match_eager():
    module = stretto.compile(nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True).eval())
    assert_matches_eager(module, torch.tensor([1, 2, 8, 3]), torch.tensor([0, 1, 4]))


def test_print_prints_on_every_call(capsys):
    module = stretto.compile(Function(lambda x: print("shape", *x.shape)))
    module(torch.ones(2))
    module(torch.ones(2))
    assert capsys.readouterr().out == "shape 2\nshape 2\n"


def test_gradients_taken_inside_forward():
    def slope(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad((x**2).sum(), x)[0]

    x = torch.randn(3)
    assert_close(stretto.compile(Function(slope))(x), 2 * x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.LSTM(8, 4, batch_first=True),
        lambda: nn.GRU(8, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 4, 3)),
        lambda: nn.Sequential(nn.LazyLinear(4), nn.Mish(), nn.PReLU(), nn.LogSoftmax(-1)),
    ],
)
def test_stock_modules_match_eager(build):
    module = stretto.compile(build().eval())
    for _ in range(2):
        assert_matches_eager(module, torch.randn(3, 5, 8))
