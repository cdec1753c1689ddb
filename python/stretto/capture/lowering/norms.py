"""Normalisation."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from stretto.capture.exceptions import GraphBreak, Unsupported
from stretto.capture.lowering.builder import Builder, Spec, Value
from stretto.capture.lowering.programs import emit
from stretto.capture.lowering.registry import Call, lowers, require_one_dtype


def _check_parameters(x: Value, *parameters: Value | None) -> None:
    """Half-precision inputs may come with float32 parameters; nothing else may differ."""
    require_one_dtype(*parameters)
    if not (x.dtype.itemsize == 2 and all(p is None or p.dtype == torch.float32 for p in parameters)):
        require_one_dtype(x, *parameters)


def _affine(g: Builder, weight: Value | None, bias: Value | None) -> list[Value]:
    if bias and not weight:
        weight = g.constant(torch.ones(bias.shape, dtype=bias.dtype, device="cpu"))
    return [g.reshape(p, (math.prod(p.shape),)) for p in (weight, bias) if p]


@lowers("group_norm")
def _group_norm(
    call: Call,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    _check_parameters(x, weight, bias)
    return call.g.node(
        "group_norm",
        [x, *_affine(call.g, weight, bias)],
        call.result,
        lambda t, w=None, b=None: torch.group_norm(t, groups, w, b, eps),
        groups=groups,
        eps=float(eps),
    )


@lowers("layer_norm")
def _layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    _check_parameters(x, weight, bias)
    g, width = call.g, math.prod(shape)
    rows = g.reshape(x, (*x.shape[: -len(shape)], width))
    result = g.node(
        "layer_norm",
        [rows, *_affine(g, weight, bias)],
        Spec(rows.shape, call.result.dtype),
        lambda t, w=None, b=None: functional.layer_norm(t, (width,), w, b, eps),
        eps=float(eps),
    )
    return g.reshape(result, x.shape)


@lowers("batch_norm", "native_batch_norm")
def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    if training and (mean or variance):  # a write that the operator's schema does not declare
        raise GraphBreak("it updates the running statistics of a batch norm")
    if not mean or not variance or len(call.results) > 1:
        raise Unsupported("no kernel for batch norm with the batch's own statistics")
    _check_parameters(x, weight, bias, mean, variance)
    if any(p and p.shape != x.shape[1:2] for p in (weight, bias, mean, variance)):
        raise ValueError(f"the input has shape {list(x.shape)}, and the statistics {list(mean.shape)}")
    g = call.g
    wide = torch.promote_types(mean.dtype, torch.float32)
    channels = Spec(mean.shape, wide)
    weight = weight or g.constant(torch.ones((), dtype=wide, device="cpu"))
    bias = bias or g.constant(torch.zeros((), dtype=wide, device="cpu"))
    scale = emit(
        g,
        ("div", weight, ("sqrt", ("add", variance, eps))),
        [weight, variance],
        channels,
        lambda w, v: w / torch.sqrt(v.to(wide) + eps),
    )
    shift = emit(
        g, ("sub", bias, ("mul", mean, scale)), [bias, mean, scale], channels, lambda b, m, s: b - m * s
    )
    scale, shift = (g.reshape(p, mean.shape + (1,) * (x.rank - 2)) for p in (scale, shift))
    return emit(
        g, ("add", ("mul", x, scale), shift), [x, scale, shift], call.result, lambda t, s, b: t * s + b
    )
