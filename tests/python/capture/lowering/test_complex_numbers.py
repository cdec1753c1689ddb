"""Rotary embeddings with complex and float64 tables, and the complex views that a recording must decline."""

import pytest
import torch

import stretto
from operator_cases import COMPLEX, PHASES, as_complex
from support import Function, assert_close, native_steps, reasons, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
HEAD = 128


def turn(x, phases):
    return torch.view_as_real(as_complex(x) * phases).flatten(-2)


def each_sample_without_its_padding(x, phases):
    """As in Wan's own code."""
    length = x.shape[1] - 3
    turned = [torch.cat([turn(each[:length].double(), phases[:length]), each[length:]]) for each in x]
    return torch.stack(turned).float()


def neighbours(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).type_as(x)


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1).float() * sin).type_as(x)


def stacked(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(x)


def assigned(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(x)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    return out


def as_phases(angles):
    return [torch.polar(torch.ones_like(angles), angles)]


def for_pairs(angles):
    return [angles.cos(), angles.sin()]


def for_channels(angles):
    return for_pairs(angles.repeat_interleave(2, -1))


# A function of the rows and the tables, and what makes those of float64 angles.
FORMS = {
    "complex64": (lambda x, p: turn(x.float(), p).type_as(x), lambda a: as_phases(a.float())),
    "polar": (lambda x, a: turn(x.float(), *as_phases(a)).type_as(x), lambda a: [a.float()]),
    "complex128": (lambda x, p: turn(x.double(), p).type_as(x), as_phases),
    "complex64 by complex128": (lambda x, p: turn(x.float(), p).type_as(x), as_phases),
    "complex128 by sample": (each_sample_without_its_padding, as_phases),
    "float64 neighbours": (neighbours, for_channels),
    "float64 halves": (halves, for_channels),
    "float64 stacked": (stacked, for_pairs),
    "float64 assigned": (assigned, for_pairs),
}
# Other float64 arithmetic is left to PyTorch above 2^22 elements. The last one's tables are that large too.
SIZES = [
    (2, 21, 3),
    pytest.param((2, 4200, 8), marks=pytest.mark.slow),
    pytest.param((1, 66000, 1), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_a_rotary_embedding_is_one_kernel_whatever_its_tables(form, dtype, size):
    function, make_tables = FORMS[form]
    args = torch.randn(*size, HEAD).to(dtype), *make_tables(torch.randn(size[1], 1, HEAD // 2).double() * 9)
    module = stretto.compile(Function(lambda *given: function(*given).clone()), strict=True)
    actual, expected = module(*args), function(*args)
    assert relative_error(actual, expected) < torch.finfo(actual.dtype).eps
    assert "rotary" in native_steps(module)


@pytest.mark.parametrize("form", ["float64 stacked", "float64 assigned", "complex128"])
def test_rows_of_float64_are_turned_in_float64(form):
    function, make_tables = FORMS[form]
    args = torch.randn(2, 5, 3, 8).double(), *make_tables(torch.randn(5, 1, 4).double())
    module = stretto.compile(Function(lambda *given: function(*given).clone()), strict=True)
    assert relative_error(module(*args), function(*args)) < torch.finfo(torch.float64).eps


def test_a_constant_table_too_large_to_fold_is_native():
    def function(x):
        angles = torch.outer(torch.arange(1100.0), torch.arange(1000.0) / 1e5)
        return turn(x, *as_phases(angles)).clone()

    x = torch.randn(1100, 2000)
    assert_close(stretto.compile(Function(function), strict=True)(x), function(x))


@pytest.mark.parametrize(
    ("function", "phases"),
    [
        (lambda z, p: z * p.conj(), PHASES),
        (lambda z, p: z * p, PHASES.conj()),
        (lambda z, p: z * p.conj().imag, PHASES),
    ],
    ids=["inside", "argument", "imaginary part"],
)
def test_a_lazy_conjugate_keeps_its_sign(function, phases):
    module = stretto.compile(Function(function))
    assert_close(module(COMPLEX, PHASES), function(COMPLEX, PHASES))
    assert_close(module(COMPLEX, phases), function(COMPLEX, phases))


def test_pairs_at_an_odd_offset_give_pytorchs_error():
    module = stretto.compile(Function(lambda x: as_complex((x + 1)[:, 1:7]).clone()))
    with pytest.raises(RuntimeError, match="storage_offset divisible by 2"):
        module(torch.randn(3, 8))


def test_a_write_that_reads_the_same_numbers_as_parts_runs_in_python():
    def function(z):
        z = z * z
        return z[1].mul_(z[0].real)

    module = stretto.compile(Function(function))
    assert_close(module(COMPLEX), function(COMPLEX))
    assert "reads memory that it also writes" in reasons(module)
