"""Views and in-place writes."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

import stretto
from stretto.capture.lowering.builder import Builder
from support import Function, assert_all_native, assert_close, assert_recorded_whole, compile_on, reasons

pytestmark = pytest.mark.usefixtures("no_grad")


def random_view(rng, x):
    if x.dim() == 0:
        return x[None]
    dim = rng.randrange(x.dim())
    size = x.shape[dim]
    start = rng.randrange(size)
    views = [
        lambda: x.transpose(dim, 0),
        lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
        lambda: x.select(dim, start - size),
        lambda: x.narrow(dim, start, rng.randint(1, size - start)),
        lambda: x[(*[slice(None)] * dim, slice(start // 2, None, rng.randint(2, 3)))],
        lambda: rng.choice(x.chunk(2, dim)),
        lambda: x.unsqueeze(dim) if x.dim() < 5 else x.squeeze(),
        lambda: x.reshape(size, -1),  # a view or a copy, as the strides allow
        lambda: x.contiguous(),
        lambda: x.detach(),
    ]
    return rng.choice(views)()


def random_value(rng, x):
    if x.dim() == 0:
        return x * 0.5
    values = [
        lambda: x * 0.5 + 1,
        lambda: x.clone(),
        lambda: x.tanh(),
        lambda: x.softmax(rng.randrange(x.dim())),
        lambda: x - x.mean(rng.randrange(x.dim()), keepdim=True),
        lambda: torch.cat([x, -x], rng.randrange(x.dim())),
        lambda: F.linear(x, torch.linspace(-0.2, 0.2, 3 * x.shape[-1]).view(3, -1)),
    ]
    return rng.choice(values)()


def random_write(rng, x):
    writes = [
        lambda: x.add_(1),
        lambda: x.mul_(x.sigmoid()),
        lambda: x.fill_(0.25),
        lambda: x.zero_(),
        lambda: x.copy_(x.mean()),
        lambda: x.clamp_(-0.5, 0.5),
        lambda: F.silu(x, inplace=True),
        lambda: x.masked_fill_(torch.arange(x.numel()).view(x.shape) % 2 == 0, -1),
    ]
    return rng.choice(writes)()


class RandomProgram(torch.nn.Module):
    def __init__(self, draws):
        super().__init__()
        self.draws = draws
        self.eval()

    def forward(self, x):
        rng = Choices(self.draws)
        pool = [x + 1]
        for _ in range(14):
            action = rng.choice([random_view, random_view, random_value, random_write, random_write])
            pool.append(action(rng, rng.choice(pool[-4:])))
        return [pool[0], *rng.sample(pool, 4)]


class Choices:
    """Replays a list of numbers: the program is the same on every call, and draws nothing."""

    def __init__(self, draws):
        self.draws = list(draws)

    def randrange(self, count):
        return int(self.draws.pop() * count)

    def randint(self, low, high):
        return low + self.randrange(high - low + 1)

    def choice(self, items):
        return items[self.randrange(len(items))]

    def sample(self, items, count):
        items = list(items)
        return [items.pop(self.randrange(len(items))) for _ in range(count)]


def sharing(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("seed", range(100))
def test_random_program_matches_eager_in_values_strides_and_aliasing(seed, native):
    source = random.Random(seed)
    module = RandomProgram([source.random() for _ in range(200)])
    x = torch.randn(4, 6, 5)
    expected = module(x)
    actual = compile_on(module, native)(x)
    assert_close(actual, expected)
    assert sharing(actual) == sharing(expected)
    assert list(map(layout, actual)) == list(map(layout, expected))
    assert_recorded_whole(module)
    if native:
        assert_all_native(module)


def test_assignments_to_slices(native):
    def function(x):
        y = x * 2
        row = y[1]
        y[:, :2] *= 1.5
        y[:, 2:4] = y[:, 4:]
        y[0] = 7
        y[y < -1] = 0
        y[torch.tensor([2])] = x[:1]
        y.unsqueeze_(0)
        return y, row + 1

    x = torch.randn(3, 6)
    module = compile_on(Function(function), native)
    assert_close(module(x), function(x))
    assert_recorded_whole(module)


def test_a_write_keeps_the_dtype_of_its_target():
    def function(x):
        whole = x.long()
        whole[0] = x[1] * 3
        return whole, x.half().add_(x)

    x = torch.randn(3, 6) * 4
    torch.testing.assert_close(stretto.compile(Function(function), strict=True)(x), function(x))


def test_a_returned_argument_is_that_argument_and_its_views_are_views():
    module = stretto.compile(Function(lambda x: (x, x[1:].t(), x.to(torch.float32))), strict=True)
    for x in torch.randn(2, 3, 4):
        same, view, converted = module(x)
        assert same is x
        assert converted is x
        assert view.data_ptr() == x[1:].data_ptr()
        assert torch.equal(view, x[1:].t())


def test_a_write_to_an_argument_reaches_the_caller():
    module = stretto.compile(Function(lambda x: x[0].add_(1) * 2))
    x = torch.zeros(2, 3)
    assert module(x).tolist() == [2, 2, 2]
    assert x.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert "writes to argument 0" in reasons(module)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x + 1).as_strided((2, 2), (1, 3)) * 2, "as_strided"),
        (lambda x: (x + 1).diagonal().add_(1)._base, "writes through diagonal"),
        (lambda x: (x + 1).view(torch.int32), "another dtype"),
        (lambda x: torch.add(x, 1, out=torch.empty(3, 3)), "other than its first"),
    ],
)
def test_aliasing_that_the_graph_cannot_express_runs_in_python(function, reason):
    x = torch.randn(3, 3)
    module = stretto.compile(Function(function))
    assert_close(module(x), function(x))
    assert reason in reasons(module)


def test_an_overlapping_write_fails_as_in_eager():
    def function(x):
        y = x + 1
        return y[1:].add_(y[:-1])

    with pytest.raises(RuntimeError, match="single memory location"):
        stretto.compile(Function(function))(torch.randn(5))


def test_channels_last_stays_channels_last():
    module = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU()).eval()
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    expected = module(x)
    actual = stretto.compile(module, strict=True)(x)
    assert_close(actual, expected)
    assert actual.stride() == expected.stride()


def fill_rows(x):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = x[t] * 2 + (out[t - 1] if t else 0)
    return out


def fill_cells(x):
    out = torch.empty_like(x)
    for i in reversed(range(len(x) // 8)):
        for j in range(8):
            out[8 * i : 8 * i + 8, j] = x[8 * i : 8 * i + 8, j] + i
    return out


@pytest.mark.parametrize("fill", [fill_rows, fill_cells])
def test_filling_a_tensor_slice_by_slice_does_not_copy_it_for_each(fill, monkeypatch):
    def counting(builder, parts, dim):
        joined.append(sum(math.prod(part.shape) for part in parts))
        return concat(builder, parts, dim)

    joined, concat, x = [], Builder.concat, torch.randn(160, 8, 4)
    monkeypatch.setattr(Builder, "concat", counting)
    assert_close(stretto.compile(Function(fill), strict=True)(x), fill(x))
    assert x.numel() <= sum(joined) <= 12 * x.numel()


def test_a_repeated_call_that_fills_its_result_reads_its_own_input():
    def padded(x, y):
        return [F.pad(each, (1, 2, 2, 1), mode="circular") for each in (x, y)]

    args = torch.randn(2, 1, 3, 5, 4).clone().unbind()
    assert_close(stretto.compile(Function(padded), strict=True)(*args), padded(*args))


def test_many_writes_that_would_each_copy_a_tensor_run_in_python():
    def scatter(x, places):
        out = torch.zeros_like(x)
        for t in range(len(x)):
            out[places[t : t + 1]] = x[t]
        return out

    module, args = stretto.compile(Function(scatter)), (torch.randn(50, 4), torch.randperm(50))
    assert_close(module(*args), scatter(*args))
    assert "would copy it each time" in reasons(module)
