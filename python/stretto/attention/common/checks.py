"""Checks of the arguments that several backends take. Each error names the argument."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HEADS_FIRST = ("batch", "heads", "tokens", "head size")
PACKED = ("tokens", "heads", "head size")
_NUMBERS: Any = (float, numbers.Real, torch.SymFloat, torch.SymInt)


def tensor(name: str, value: Any, dimensions: Sequence[str] | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.is_nested or value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got a nested or sparse one")
    if dimensions is not None and value.dim() != len(dimensions):
        raise ValueError(f"{name} must be [{', '.join(dimensions)}]; got shape {list(value.shape)}")


def like_query(name: str, value: Tensor, query: Tensor) -> None:
    if value.dtype != query.dtype or value.device != query.device:
        raise ValueError(
            f"{name} must be {query.dtype} on {query.device}, as query is; "
            f"got {value.dtype} on {value.device}"
        )


def operands(query: Tensor, key: Tensor, value: Tensor, dimensions: Sequence[str]) -> None:
    """Without broadcasting. Heads are the second dimension, and those of the keys may be shared."""
    for name, each in (("query", query), ("key", key), ("value", value)):
        tensor(name, each, dimensions)
        like_query(name, each, query)
    (batch, heads, *_, size), groups = query.shape, key.shape[1]
    if key.shape[-1] != size or (heads % groups if groups else heads):
        raise ValueError(
            f"key must have query's head size, {size}, and heads that divide its {heads}; "
            f"got shape {list(key.shape)}"
        )
    if dimensions[0] == "batch" and key.shape[0] != batch:
        raise ValueError(f"key must have query's batch of {batch}; got shape {list(key.shape)}")
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value must begin as key, {list(key.shape)}; got shape {list(value.shape)}")


def broadcasts(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.dim() > len(shape) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to [{meaning}], {list(shape)}; got shape {list(value.shape)}"
        )


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not (least <= value <= most and -math.inf < value < math.inf):
        bounds = f" from {least:g} to {most:g}" if most < math.inf else f", {least:g} or more"
        raise ValueError(
            f"{name} must be a finite number{bounds if least > -math.inf else ''}; got {value!r}"
        )
    return float(value)


def scale(value: Any, head_size: int) -> float:
    return max(head_size, 1) ** -0.5 if value is None else number("scale", value)


def whole_number(name: str, value: Any, least: int) -> int:
    found = _integers([value])
    if found is None or found[0] < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {_shown(value)}")
    return found[0]


def whole_numbers(name: str, value: Any, count: int | None, least: int) -> tuple[int, ...]:
    """From a sequence, an array or a tensor."""
    found = _integers(value.tolist() if hasattr(value, "tolist") else value)
    if found is None or count not in (None, len(found)) or any(each < least for each in found):
        many = "whole numbers" if count is None else f"{count} whole number{'s' * (count != 1)}"
        raise ValueError(f"{name} must be {many}, each {least} or more; got {_shown(value)}")
    return found


def starts(name: str, value: Any, tokens: int) -> tuple[int, ...]:
    found = whole_numbers(name, value, None, 0)
    if not found or found[0] != 0 or found[-1] != tokens or any(map(operator.gt, found, found[1:])):
        raise ValueError(f"{name} must rise from 0 to the {tokens} tokens; got {_shown(list(found))}")
    return found


def _integers(values: Any) -> tuple[int, ...] | None:
    if not isinstance(values, list | tuple | range) or any(isinstance(each, bool) for each in values):
        return None
    try:
        return tuple(operator.index(each) for each in values)
    except TypeError:
        return None


def _shown(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 120 else f"{text[:80]} ... {text[-35:]}"
