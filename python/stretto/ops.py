"""Fused operations, which are also the custom operators `torch.ops.stretto.*`.

Plain CPU tensors run on Stretto's kernels, from a plan that is kept for each shape. Anything else runs the
operation's definition in PyTorch: other devices, gradients, and tracers. So inside a compiled module they
fuse with their neighbours, at the module's precision.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from stretto.base.stats import Stats
from stretto.capture.functions import CompiledFunction, Declined, is_plain_inference
from stretto.capture.replay.options import PRECISIONS, Options

__all__ = ["convolution", "geglu", "group_norm", "layer_norm", "linear", "matmul", "quantized_linear"]

_MAX_PLANS = 512  # for each operation; one uncompiled UNet calls about fifty kinds of convolution
_OPTIONS = {precision: Options(precision=precision) for precision in PRECISIONS}
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_library = torch.library.Library("stretto", "DEF")


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    add: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    precision: str = "exact",
) -> Tensor:
    """`activation(conv(input, weight, bias) + alpha * add)`, in one to three dimensions."""
    sizes = (
        [each] if isinstance(each, int) else each for each in (stride, padding, dilation, output_padding)
    )
    return torch.ops.stretto.convolution.default(
        input, weight, bias, *sizes, groups, transposed, add, alpha, activation, precision
    )


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    add: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    precision: str = "exact",
) -> Tensor:
    """`activation(input @ weight.T + bias + alpha * add)`."""
    return torch.ops.stretto.linear.default(input, weight, bias, add, alpha, activation, precision)


def quantized_linear(
    input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, precision: str = "exact"
) -> Tensor:
    """`linear` with the weights `weight * scale`: int8 values, and one scale for all or for each row."""
    return torch.ops.stretto.quantized_linear.default(input, weight, scale, bias, precision)


def geglu(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str = "exact") -> Tensor:
    """`a * gelu(b)`, where `a` and `b` are the halves of `linear(input, weight, bias)`."""
    return torch.ops.stretto.geglu.default(input, weight, bias, precision)


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    scale: float = 1.0,
    add: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    precision: str = "exact",
) -> Tensor:
    """`activation(scale * (input @ other) + alpha * add)`."""
    return torch.ops.stretto.matmul.default(input, other, scale, add, alpha, activation, precision)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(group_norm(input))`."""
    return torch.ops.stretto.group_norm.default(input, num_groups, weight, bias, eps, activation)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    return torch.ops.stretto.layer_norm.default(input, normalized_shape, weight, bias, eps)


def _operator(parameters: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a definition. A last parameter named `precision` goes to the planner instead."""

    def register(definition: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = definition.__name__.lstrip("_")
        names = [parameter.split()[-1] for parameter in parameters.split(",")]
        has_precision = names[-1] == "precision"
        names = names[:-1] if has_precision else names
        weights = [i for i, each in enumerate(names) if each in ("weight", "bias")]
        function = CompiledFunction(definition, names, weights, _MAX_PLANS)
        stats = Stats(f"stretto.ops.{name}")

        @torch._disable_dynamo  # or it would trace this where a compiled function runs eagerly
        def kernel(*args: Any) -> Tensor:
            precision, args = (args[-1], args[:-1]) if has_precision else ("exact", args)
            options = _OPTIONS.get(precision) or Options(precision=precision)
            if is_plain_inference(args):
                try:
                    return function.replay(args, options, stats)
                except Declined:
                    pass
            return definition(*args)

        _library.define(f"{name}({parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
        # A composite operator gets its gradients, its fake kernel and its decomposition from what it calls.
        _library.impl(name, kernel, "CompositeImplicitAutograd")
        return definition

    return register


def _finish(y: Tensor, add: Tensor | None, alpha: float, activation: str | None) -> Tensor:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(_ACTIVATIONS)}; got {activation!r}")
    return _ACTIVATIONS[activation](y if add is None else torch.add(y, add, alpha=alpha))


_EPILOGUE = "Tensor? add, float alpha, str? activation, str precision"


@_operator(
    "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    f"int[] output_padding, int groups, bool transposed, {_EPILOGUE}"
)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    output_padding: list[int],
    groups: int,
    transposed: bool,
    *epilogue: Any,
) -> Tensor:
    if weight.dim() not in (3, 4, 5):
        raise ValueError(f"weight must have 3 to 5 dimensions; got shape {list(weight.shape)}")
    if transposed:
        spread = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[weight.dim() - 3]
        return _finish(
            spread(input, weight, bias, stride, padding, output_padding, groups, dilation), *epilogue
        )
    if any(output_padding):
        raise ValueError(f"output_padding must be 0 unless transposed is True; got {output_padding}")
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[weight.dim() - 3]
    return _finish(convolve(input, weight, bias, stride, padding, dilation, groups), *epilogue)


@_operator(f"Tensor input, Tensor weight, Tensor? bias, {_EPILOGUE}")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None, *epilogue: Any) -> Tensor:
    return _finish(functional.linear(input, weight, bias), *epilogue)


@_operator("Tensor input, Tensor weight, Tensor scale, Tensor? bias, str precision")
def _quantized_linear(input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype != torch.int8 or weight.dim() != 2:
        raise TypeError(f"weight must be a matrix of int8; got {weight.dtype} of shape {list(weight.shape)}")
    if scale.dim() > 1 or scale.numel() not in (1, weight.shape[0]):
        raise ValueError(f"scale must hold 1 or {weight.shape[0]} values; got shape {list(scale.shape)}")
    if not input.is_floating_point():
        raise TypeError(f"input must be of a floating-point type; got {input.dtype}")
    weight = (weight * scale.reshape(-1, 1)).to(input.dtype)
    return functional.linear(input, weight, None if bias is None else bias.to(input.dtype))


@_operator("Tensor input, Tensor weight, Tensor? bias, str precision")
def _geglu(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() != 2 or weight.shape[0] % 2:
        raise ValueError(
            f"weight must be a matrix with an even number of rows; got shape {list(weight.shape)}"
        )
    values, gates = functional.linear(input, weight, bias).chunk(2, dim=-1)
    return values * functional.gelu(gates)


@_operator(f"Tensor input, Tensor other, float scale, {_EPILOGUE}")
def _matmul(input: Tensor, other: Tensor, scale: float, *epilogue: Any) -> Tensor:
    return _finish(input @ other if scale == 1 else (input @ other) * scale, *epilogue)


@_operator("Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? activation")
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    y = functional.group_norm(input, num_groups, weight, bias, eps)
    # PyTorch's fake kernel forgets channels-last, where its real one keeps it.
    return _finish(y.contiguous(memory_format=suggest_memory_format(input)), None, 1.0, activation)


@_operator("Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps")
def _layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)
