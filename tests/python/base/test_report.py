"""The figures that explain gives."""

import time

import pytest
import torch
from torch import nn

import stretto
from support import Block, Function

pytestmark = pytest.mark.usefixtures("no_grad")


def test_a_report_before_any_call():
    report = stretto.explain(stretto.compile(Block()))
    assert isinstance(report, stretto.Report)
    assert (report.recordings, report.native_fraction, report.fallbacks) == (0, 0, [])
    assert "not called yet" in str(report)


def test_operations_add_up_over_calls_and_an_old_report_stays_as_it_was():
    module = stretto.compile(nn.Linear(64, 32, bias=False).eval())
    module(torch.randn(16, 64))
    first = stretto.explain(module)
    module(torch.randn(16, 64))
    for report, calls in ((first, 1), (stretto.explain(module), 2)):
        (linear,) = report.operations
        assert (linear.component, linear.native, linear.calls) == ("Linear", True, calls)
        assert linear.flops == calls * 2 * 16 * 64 * 32
        assert min(linear.seconds, linear.executed_flops, linear.tasks, report.compile_seconds) > 0


def test_an_operator_in_pytorch_is_listed_with_its_place_time_and_share():
    module = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.ConvTranspose2d(4, 12, 1, bias=False)).eval()
    stretto.compile(module)(torch.randn(1, 4, 8, 8))
    report = stretto.explain(module)
    (fallback,) = report.fallbacks
    assert (fallback.scope, fallback.calls) == ("Sequential.1", 1)
    assert fallback.seconds > 0
    assert report.native_fraction == pytest.approx(0.25)
    for part in ("25.00%", "1 recording ", "conv", "GFLOP/s", "no kernel for transposed convolution"):
        assert part in str(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_arithmetic_in_a_python_forward_counts_against_the_share(mode):
    layer, matrix = nn.Linear(32, 32, bias=False).eval(), torch.randn(32, 96)
    module = Function(lambda x: (layer(x) @ matrix).tolist())
    module.layer = layer
    stretto.compile(module)
    with mode():
        for _ in range(3):
            module(torch.randn(8, 32))
    assert stretto.explain(module).native_fraction == pytest.approx(0.25)


def test_time_is_charged_to_the_forward_that_spent_it():
    module = stretto.compile(nn.Sequential(Function(lambda x: time.sleep(0.05))).eval())
    start = time.perf_counter()
    module(torch.ones(1))
    elapsed = time.perf_counter() - start
    seconds = {fallback.name: fallback.seconds for fallback in stretto.explain(module).fallbacks}
    assert seconds["Function"] >= 0.05
    assert seconds["Sequential"] <= elapsed - 0.05
