"""The estimate of PyTorch's arithmetic, whether operators arrive whole or decomposed."""

import pytest
import torch
from torch.nn import functional as F

from stretto.capture.trace.flops import FlopMeter

X = torch.randn(2, 4, 16, 32)
LSTM = torch.nn.LSTM(32, 64)
CASES = {
    "linear": (lambda: F.linear(X, X[0, 0]), 2 * X.numel() * 16),
    "conv": (lambda: F.conv2d(X, X[..., :3, :3], padding=1), 2 * X.numel() * 2 * 9),
    "transposed conv": (lambda: F.conv_transpose2d(X, X.transpose(0, 1)[..., :3, :3]), 2 * X.numel() * 2 * 9),
    "attention": (lambda: F.scaled_dot_product_attention(X, X, X), 4 * X.numel() * 16),
    "einsum": (lambda: torch.einsum("...ik,...jk->...ij", X, X), 2 * X.numel() * 16),
    "lstm": (lambda: LSTM(X[0]), 2 * 4 * 16 * 4 * 64 * (32 + 64)),
    "pointwise": (lambda: X.transpose(0, 1).tanh(), X.numel()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_estimate_is_near_the_definition(name, mode):
    function, flops = CASES[name]
    with mode(), FlopMeter() as meter:
        function()
    assert meter.flops == pytest.approx(flops, rel=0.05)


def test_a_quantized_product_counts_as_a_product():
    a, b = torch.ones(32, 16, dtype=torch.int8), torch.ones(16, 8, dtype=torch.int8)
    with FlopMeter() as meter:
        torch._int_mm(a, b)
    assert meter.flops == 2 * 32 * 16 * 8
