"""Pointwise programs, written as nested tuples such as ("mul", x, ("sigmoid", x))."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stretto.capture.exceptions import Unsupported
from stretto.capture.lowering.builder import ROUNDINGS, Builder, Closure, Spec, Value

Expression = Any  # a Value, a number, or a tuple of a scalar operator's name and its operands

_INTEGER_OPERATORS = frozenset(
    {"neg", "abs", "relu", "add", "sub", "mul", "minimum", "maximum", "eq", "ne", "lt", "le", "where"}
)
_MAX_INTEGER_CONSTANT = 2**53


def is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def emit(
    g: Builder, expression: Expression, inputs: Sequence[Value], result: Spec, closure: Closure
) -> Value:
    """Adds a pointwise node, if the core's arithmetic (program.h) gives what PyTorch's does."""
    dtypes = [result.dtype, *(value.dtype for value in inputs)]
    if any(dtype.is_complex for dtype in dtypes):
        raise Unsupported("no kernel for complex numbers")
    in_integers = all(map(is_integral, dtypes))
    program: list[tuple[Any, ...]] = []
    positions: dict[tuple[Any, ...], int] = {}

    def add(item: Expression) -> int:
        instruction: tuple[Any, ...]
        if isinstance(item, Value):
            instruction = ("input", inputs.index(item))
        elif isinstance(item, tuple):
            if in_integers and item[0] not in _INTEGER_OPERATORS:
                raise Unsupported(f"no kernel for {item[0]} on integers")
            instruction = (item[0], *map(add, item[1:]))
        else:
            if in_integers and not (abs(item) <= _MAX_INTEGER_CONSTANT and item == int(item)):
                raise Unsupported(f"no kernel that combines integers with {item}")
            program.append(("const", float(item)))
            return len(program) - 1
        if instruction not in positions:
            positions[instruction] = len(program)
            program.append(instruction)
        return positions[instruction]

    # Half types are held as float32, which is only more precise. But a vector may hold timesteps, whose
    # sinusoids turn eager's rounding into another embedding, so there it is kept.
    if sum(size > 1 for size in result.shape) <= 1 and result.dtype in ROUNDINGS:
        expression = (ROUNDINGS[result.dtype], expression)
    add(expression)
    return g.nodes("pointwise", inputs, [result], closure, program=program)[0]


def converted(operand: Value | float, dtype: torch.dtype) -> Expression:
    """The operand after PyTorch's cast to `dtype`, for operators that would show the difference."""
    if isinstance(operand, Value):
        if operand.dtype == dtype or dtype in (torch.float32, torch.float64):
            return operand
        if is_integral(dtype) and torch.promote_types(operand.dtype, dtype) == dtype:
            return operand
        if dtype in ROUNDINGS and operand.dtype in (torch.float32, *ROUNDINGS):
            return (ROUNDINGS[dtype], operand)
        raise Unsupported(f"no kernel that converts {operand.dtype} to {dtype} on the way")
    if dtype.is_complex or isinstance(operand, complex):
        raise Unsupported("no kernel for complex numbers")
    if dtype == torch.bool:
        return bool(operand)
    if is_integral(dtype):
        if torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max:
            return int(operand)
    elif not math.isfinite(operand) or abs(operand) <= torch.finfo(dtype).max:
        return torch.tensor(float(operand), dtype=dtype, device="cpu").item()
    raise Unsupported(f"{operand} does not fit {dtype}")
