"""One product as a module for Stretto, and in each way that PyTorch can give it to oneDNN or MKL."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stretto.bench.products.shapes import Product

Call = Callable[[], Tensor]

INT8 = "packed int8"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A masked product hides this many keys, too few for any kernel to gain by skipping them.
_HIDDEN_KEYS = 3
# Activations are normal, so these cover four deviations on each side.
_INT8_STEP, _INT8_ZERO = 1 / 32, 128


def make_inputs(product: Product, dtype: torch.dtype) -> list[Tensor]:
    """In the layouts that they have inside a model."""
    if product.kind != "attention":
        x = torch.randn(product.x).to(dtype)
        return [x.contiguous(memory_format=_CHANNELS_LAST[x.ndim]) if product.kind == "conv" else x]
    inputs = [
        torch.randn(batch, tokens, heads, size).to(dtype).transpose(1, 2)
        for batch, heads, tokens, size in (product.x, product.weight, product.weight)
    ]
    if product.mask:
        keys = product.mask[-1]
        inputs.append((torch.arange(keys) < keys - _HIDDEN_KEYS).expand(product.mask).contiguous())
    return inputs


def converted(inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [x.to(dtype) if x.is_floating_point() else x for x in inputs]


class Layer(nn.Module):
    """The product with seeded weights. Its copies have equal ones, in memory of their own."""

    def __init__(self, product: Product, dtype: torch.dtype) -> None:
        super().__init__()
        self.product = product
        self.weight = self.bias = None
        if product.kind != "attention":
            bound = math.sqrt(3 / math.prod(product.weight[1:]))
            self.weight = nn.Parameter(torch.empty(product.weight).uniform_(-bound, bound).to(dtype))
        if product.has_bias:
            self.bias = nn.Parameter((0.1 * torch.randn(product.weight[0])).to(dtype))
        self.eval().requires_grad_(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        return _apply(self.product, self.weight, self.bias, *inputs)


def _apply(product: Product, weight: Any, bias: Any, *inputs: Any) -> Tensor:
    if product.kind == "attention":
        grouped = product.x[1] != product.weight[1]
        query, key, value = inputs[:3]
        mask = inputs[3] if product.mask else None
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)
    if product.kind == "linear":
        return functional.linear(inputs[0], weight, bias)
    conv = functional.conv2d if weight.ndim == 4 else functional.conv3d
    return conv(inputs[0], weight, bias, product.stride, product.padding, 1, product.groups)


def _as_called(layer: Any, inputs: list[Tensor]) -> Call:
    weight = layer.weight
    if layer.product.kind == "conv":
        weight = weight.contiguous(memory_format=_CHANNELS_LAST[weight.ndim])
    return partial(_apply, layer.product, weight, layer.bias, *inputs)


def _packed(layer: Any, inputs: list[Tensor]) -> Call:
    """As Inductor calls it, with frozen weights."""
    product, ops, (x,) = layer.product, torch.ops.mkldnn, inputs
    if product.kind == "linear":
        weight = ops._reorder_linear_weight(layer.weight, len(x))
        return partial(ops._linear_pointwise, x, weight, layer.bias, "none", [], "")
    settings = (product.padding, product.stride, [1] * len(product.stride), product.groups)
    weight = ops._reorder_convolution_weight(layer.weight, *settings, product.x)
    return partial(ops._convolution_pointwise, x, weight, layer.bias, *settings, "none", [], "")


def _packed_int8(layer: Any, inputs: list[Tensor]) -> Call:
    """Its activations come quantised, which Stretto has to do within its own time."""
    product, ops, (x,) = layer.product, torch.ops.onednn, inputs
    # Seven bits cost no speed, and do not saturate on a CPU without VNNI.
    steps = layer.weight.float().flatten(1).abs().amax(1) / 63
    weight = (layer.weight / steps.view(-1, *[1] * (x.ndim - 1))).round().to(torch.int8)
    bias = None if layer.bias is None else layer.bias.float()
    left = (
        (x.float() / _INT8_STEP + _INT8_ZERO).round().clamp(0, 255).to(torch.uint8),
        _INT8_STEP,
        _INT8_ZERO,
    )
    right = (steps, torch.zeros(len(steps), dtype=torch.int64), bias)
    result: tuple[Any, ...] = (1.0, 0, x.dtype, "none", [], "")
    if product.kind == "linear":
        return partial(ops.qlinear_pointwise, *left, ops.qlinear_prepack(weight, product.x), *right, *result)
    settings = (product.stride, product.padding, [1] * len(product.stride), product.groups)
    packed = ops.qconv_prepack(weight, steps, *left[1:], *settings, product.x)
    return partial(ops.qconv_pointwise, *left, packed, *right, *settings, *result)


def of(product: Product, precision: str) -> dict[str, Callable[[Any, list[Tensor]], Call]]:
    """Each makes a call from a layer and its inputs. PyTorch has one way for attention, and no int8."""
    if product.kind == "attention" or not torch.backends.mkldnn.is_available():
        return {"as called": _as_called}
    return {INT8: _packed_int8} if precision == "int8" else {"as called": _as_called, "packed": _packed}
