"""Python numbers that Dynamo has made inputs of a graph: integers as they are, and floats as tensors."""

import operator
from typing import Any

import torch
from torch import fx

_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv}
_IN_PLACE = {operator.iadd, operator.isub, operator.imul, operator.itruediv}


def is_wrapped(placeholder: fx.Node) -> bool:
    """Whether the graph takes this tensor only for the number in it."""
    return bool(placeholder.users) and all(
        user.op == "call_method" and user.target == "item" for user in placeholder.users
    )


def is_operand(placeholder: fx.Node) -> bool:
    """Whether a float32 tensor would do in place of this number, so that its value needs no guard."""
    if is_wrapped(placeholder):
        return all(map(_is_operand, placeholder.users))
    return isinstance(example_of(placeholder), torch.SymInt | torch.SymFloat) and _is_operand(placeholder)


def _is_operand(number: fx.Node) -> bool:
    return bool(number.users) and all(_only_scales_or_shifts(user, number) for user in number.users)


def _only_scales_or_shifts(node: fx.Node, number: fx.Node) -> bool:
    if not (node.target in _ARITHMETIC or (node.target in _IN_PLACE and node.args[1] is number)):
        return False
    other = example_of(node.args[0] if node.args[1] is number else node.args[1])
    # A tensor with no dimensions would take part in type promotion, and float64 would show the rounding.
    up_to_float32 = (torch.float32, torch.float16, torch.bfloat16)
    return isinstance(other, torch.Tensor) and other.dim() > 0 and other.dtype in up_to_float32


def example_of(argument: Any) -> Any:
    """The fake tensor or symbol that Dynamo computed for a node."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else None
