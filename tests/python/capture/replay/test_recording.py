"""Replay: threads, interruption, memory and errors inside a plan."""

import logging
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stretto
from stretto import _core
from support import (
    Block,
    Function,
    assert_all_native,
    assert_close,
    assert_matches_eager,
    compile_on,
    recordings,
)

pytestmark = pytest.mark.usefixtures("no_grad")


def test_calls_from_several_threads_get_their_own_results():
    module = nn.Sequential(Block(), Function(lambda x: x.cumsum(0)), Block()).eval()
    inputs = [torch.randn(64 + i % 3, 8) for i in range(48)]
    expected = [module(x) for x in inputs]
    stretto.compile(module)
    with ThreadPoolExecutor(6) as pool:
        assert_close(list(pool.map(torch.no_grad()(module), inputs)), expected)
    assert recordings(module) == 3
    assert stretto.explain(module).fallbacks[0].calls == len(inputs)


def test_a_new_thread_count_plans_again_without_recording(caplog):
    module = stretto.compile(Block())
    x, threads = torch.randn(2, 8), torch.get_num_threads()
    module(x)
    torch.set_num_threads(threads + 1)
    try:
        with caplog.at_level(logging.INFO, "stretto"):
            assert_matches_eager(module, x)
    finally:
        torch.set_num_threads(threads)
    assert [message.split()[0] for message in caplog.messages] == ["planned"]


def test_ctrl_c_stops_a_step_promptly():
    layer = nn.Linear(1024, 1024)
    module = stretto.compile(nn.Sequential(*[layer, nn.Tanh()] * 100).eval(), strict=True)
    x = torch.randn(512, 1024)
    expected = module(x)
    step = sum(operation.seconds for operation in stretto.explain(module).operations)
    timer = threading.Timer(step / 10, signal.raise_signal, [signal.SIGINT])
    start = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        module(x)
    assert time.perf_counter() - start < step * 0.7
    timer.join()
    assert torch.equal(module(x), expected)


def test_ctrl_c_while_recording_leaves_no_trace():
    class Interrupted(Block):
        def forward(self, x, interrupt):
            if interrupt:
                vars(self)["kept"] = x + 1
                raise KeyboardInterrupt
            return super().forward(x)

    module = stretto.compile(Interrupted())
    with pytest.raises(KeyboardInterrupt):
        module(torch.randn(2, 8), True)
    assert not hasattr(module, "kept")
    assert not torch.is_inference_mode_enabled()
    assert_matches_eager(module, torch.randn(2, 8), False)
    assert_all_native(module)


@pytest.mark.parametrize(
    "function", [lambda x: x + x.T, lambda x: (x @ x.T).softmax(-1).mean(0)], ids=["output", "arena"]
)
def test_a_plan_too_big_for_memory_raises_and_leaves_the_module_usable(function):
    module = stretto.compile(Function(function))
    with pytest.raises(MemoryError):
        module(torch.ones(1 << 21, 1))
    assert_matches_eager(module, torch.randn(5, 1))


@pytest.mark.parametrize("index", [10, -1])
def test_an_index_out_of_range_raises_and_leaves_the_module_usable(index, native):
    module = compile_on(nn.Embedding(10, 4).eval(), native)
    with pytest.raises(IndexError):
        module(torch.tensor([index]))
    assert_matches_eager(module, torch.tensor([9]))


def test_an_error_in_a_pytorch_operator_reaches_the_caller():
    module = stretto.compile(Function(lambda x: torch.multinomial(x * 2, 1)))
    with pytest.raises(RuntimeError, match="probability tensor"):
        module(torch.tensor([-1.0, 1.0]))
    assert module(torch.tensor([0.0, 1.0])).item() == 1


def test_plans_share_one_arena():
    modules = [stretto.compile(Block()) for _ in range(4)]
    modules[0](torch.randn(1 << 18, 8))
    held = _core.arena_bytes_held()
    for rows, module in enumerate(modules):
        module(torch.randn((1 << 18) - rows, 8))
    assert 0 < _core.arena_bytes_held() <= held
