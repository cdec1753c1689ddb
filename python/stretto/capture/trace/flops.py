"""Estimates the arithmetic of operators that PyTorch runs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from stretto.capture.lowering.builder import as_tensors
from stretto.capture.trace.modes import OverlappingMode

_PRODUCTS = {
    "linear": 0,
    "mv": 0,
    "dot": 0,
    "matmul": 0,
    "addmv": 1,
}  # the operand that ends in the summed size
_QUANTIZED_PRODUCT = re.compile(r"_int_mm|pack_mm|quant_matmul|qlinear|_linear_pointwise")


def estimate_flops(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> float:
    """Follows `count_flops` in graph.h: two for a multiply-add, else one for each element written."""
    written = sum(tensor.numel() for tensor in as_tensors(result))
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    if "scaled_dot_product" in name and "backward" not in name:
        query, key, value = args[:3]
        return 2.0 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name in _PRODUCTS:
        return 2.0 * written * args[_PRODUCTS[name]].size(-1)
    if _QUANTIZED_PRODUCT.search(op.overloadpacket.__name__) and isinstance(args[0], torch.Tensor):
        return 2.0 * written * args[0].size(-1)
    # PyTorch's formulas cover only decomposed operators, and under inference_mode these arrive whole.
    if name in ("conv1d", "conv2d", "conv3d"):
        return 2.0 * written * math.prod(args[1].shape[1:])
    if name.startswith("conv_transpose"):
        return 2.0 * args[0].numel() * math.prod(args[1].shape[1:])
    if name == "einsum":
        return _einsum_flops(*args[:2])
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        weights = sum(tensor.numel() for tensor in as_tensors(args[2:]) if tensor.dim() == 2)
        return 2.0 * math.prod(args[0].shape[:-1]) * weights
    if name == "mkldnn_rnn_layer":
        return 2.0 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
    if formula := flop_registry.get(op.overloadpacket):
        return float(formula(*args, **kwargs, out_val=result))
    return 0.0 if op.is_view else float(written)


class FlopMeter(OverlappingMode):
    """Adds up the estimates for the operators that run under it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing under it, and raise for `fullgraph=True` and flex attention."""
        return True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if isinstance(op, torch._ops.OpOverload) and not any(t.is_nested for t in as_tensors(args)):
            self.flops += estimate_flops(op, args, kwargs, result)
        return result


def _einsum_flops(equation: str, operands: Sequence[torch.Tensor]) -> float:
    """One multiply-add for each combination of indices."""
    sizes: dict[str, int] = {}
    for term, operand in zip(equation.replace(" ", "").partition("->")[0].split(","), operands, strict=False):
        head, _, tail = term.partition("...")
        inner = math.prod(operand.shape[len(head) : operand.dim() - len(tail)])
        named = [*zip(head, operand.shape, strict=False), *zip(tail[::-1], operand.shape[::-1], strict=False)]
        for index, size in [*named, ("...", inner)]:
            sizes[index] = max(sizes.get(index, 0), size)
    return 2.0 * math.prod(sizes.values())
