"""Only calls that are known to be pure are left out of a replay, and a recording disturbs nothing."""

import cProfile
import ctypes
import functools
import gc
import os
import random
import signal
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stretto
from support import (
    Block,
    Function,
    assert_close,
    assert_matches_eager,
    assert_recorded_whole,
    assert_thread_is_clean,
    reasons,
)

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.ones(2, 8)


def sources(folder):
    """Each gives a new number at every call, after `os.environ["STEP"]` and a file have changed."""
    draw, cell = random.Random(1).random, ctypes.c_double()
    return cell, {
        "a bound draw": draw,
        "a partial": functools.partial(draw),
        "a map": lambda: sum(map(random.getrandbits, [20])),
        "a draw in Python": lambda: random.gauss(0, 1),
        "NumPy's draw": lambda: np.random.rand(),
        "an unseeded generator": lambda: np.random.default_rng().random(),
        "the whole environment": lambda: float(dict(os.environ)["STEP"]),
        "a file": lambda: float((folder / "step").read_text()),
        "a file through NumPy": lambda: np.fromfile(str(folder / "step"), sep=" ")[0],
        "the clock": lambda: time.perf_counter_ns() % 1000003,
        "a local import": lambda: __import__("time").perf_counter_ns() % 1000003,
        "a C object": lambda: cell.value,
    }


@pytest.mark.parametrize("name", sources(None)[1])
def test_a_number_from_outside_is_read_at_every_call(name, tmp_path, monkeypatch):
    cell, all_sources = sources(tmp_path)
    source, seen = all_sources[name], set()
    module = stretto.compile(Function(lambda x: x * source()))
    for step in range(3):
        monkeypatch.setenv("STEP", str(step))
        (tmp_path / "step").write_text(str(step))
        cell.value = step
        seen.add(module(X)[0, 0].item())
    assert len(seen) == 3
    assert "every call" in reasons(module) or "cannot be guarded" in reasons(module)


@pytest.mark.parametrize("read", [os.getenv, os.environ.get, lambda name, _: int(name in os.environ)])
def test_an_environment_variable_is_guarded(read, monkeypatch):
    module = stretto.compile(Function(lambda x: x * float(read("GAIN", 0))), strict=True)
    assert not module(X).any()
    monkeypatch.setenv("GAIN", "1")
    assert_close(module(X), X)


def test_an_effect_happens_once_a_call(tmp_path):
    def log(x):
        with (tmp_path / "log").open("a") as file:
            file.write("x")

    module = stretto.compile(Function(log))
    module(X), module(X)
    assert (tmp_path / "log").read_text() == "xx"


def test_a_librarys_seeding_happens_on_every_call():
    def noise(x):
        transformers.set_seed(3)
        return torch.randn_like(x)

    module = stretto.compile(Function(noise))
    assert_close([module(X), module(X)], [noise(X)] * 2)


def test_an_effect_that_is_not_reached_splits_nothing():
    module = stretto.compile(Function(lambda x, verbose: print(time.time()) if verbose else x + 1))
    assert_close(module(X, False), X + 1)
    assert_recorded_whole(module)


def test_a_lock_is_not_left_taken():
    lock = threading.Lock()

    def locked(x):
        with lock:
            return x * time.time()

    stretto.compile(Function(locked))(X)
    assert not lock.locked()


def test_a_mode_that_a_forward_leaves_on_stays_on():
    module = stretto.compile(Function(lambda: torch.set_autocast_enabled("cpu", True)))
    for _ in range(2):
        try:
            module()
            assert torch.is_autocast_enabled("cpu")
        finally:
            torch.set_autocast_enabled("cpu", False)


def test_what_is_computed_is_a_plain_tensor():
    module = stretto.compile(Function(lambda x: x * (type(x + 1) is torch.Tensor)), strict=True)
    assert_close(module(X), X)


def overwritten(x):
    array = np.zeros(8, np.float32)
    shared = torch.from_numpy(array)
    array[:] = 3
    result = x * shared
    array[:] = 0
    return result


def written_through(x):
    array = np.zeros(8, np.float32)
    torch.as_tensor(array).add_(2)
    return x * array[0]


@pytest.mark.parametrize("function", [overwritten, written_through])
def test_a_tensor_and_its_array_share_their_memory(function):
    assert_matches_eager(stretto.compile(Function(function)), X)


def test_an_attribute_of_a_result_is_kept():
    def tagged(x):
        y = x + 1
        y.tag = "kept"
        return y

    assert stretto.compile(Function(tagged))(X).tag == "kept"


@contextmanager
def meanwhile(action, code=Block.forward.__code__):
    """Another thread calls `action` in the middle of the first recording."""
    done = []
    with ThreadPoolExecutor(1) as pool:

        def trace(frame, event, _):
            if frame.f_code is code and not done:
                done.append(pool.submit(action).result())

        pool.submit(int).result()
        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(outer)
    assert done


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_another_threads_draw_is_neither_repeated_nor_blamed(draw):
    module, drawn = stretto.compile(Block()), []
    with meanwhile(lambda: drawn.append(draw())):
        module(X)
    assert draw() != drawn[0]
    assert_recorded_whole(module)


@pytest.mark.parametrize("has_own_writes", [False, True])
def test_what_another_thread_writes_during_a_recording_stays(has_own_writes):
    class Logged(Block):
        def forward(self, x):
            result = super().forward(x) * self.gain * self.table["gain"]
            if has_own_writes:
                self.notes.count += 1
            return result

    def write():
        module.log.append("entry")
        module.table["gain"] = 3
        module.gain, module.first.weight = 2, weight

    module, weight = Logged(), nn.Parameter(torch.zeros(8, 8))
    module.log, module.table, module.gain, module.notes = [], {"gain": 1}, 1, types.SimpleNamespace()
    module.notes.count = 0
    stretto.compile(module)
    with meanwhile(write):
        module(X)
    assert (module.log, module.table, module.gain) == (["entry"], {"gain": 3}, 2)
    assert module.first.weight is weight and module.notes.count == has_own_writes
    assert_matches_eager(module, X)


def test_threads_that_all_count_their_calls_lose_none():
    class Counted(Block):
        def forward(self, x):
            result = super().forward(x)
            self.log.append(len(x))
            return result

    module = Counted()
    module.log = []
    stretto.compile(module)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(lambda rows: module(torch.ones(rows, 8))), range(1, 41)))
    assert sorted(module.log) == list(range(1, 41))


def test_own_writes_happen_once_though_other_threads_exist():
    def count(x):
        state["calls"] += 1
        state["kept"] = x + 1

    state = {"calls": 0}
    module = stretto.compile(Function(count))
    with meanwhile(int, count.__code__):
        module(X)
    assert state["calls"] == 1
    assert_close(state["kept"], X + 1)


def test_no_fake_tensor_stays_in_a_cache_that_the_collector_has_frozen():
    table = functools.lru_cache(lambda size: torch.arange(size) * 2.0)
    module = stretto.compile(Function(lambda x: x + table(8)))
    gc.freeze()
    try:
        assert_close(module(X), X + torch.arange(8) * 2)
    finally:
        gc.unfreeze()
    assert table(8).sum() == 56


def test_a_signals_handler_runs_whole_and_splits_nothing(tmp_path):
    module = stretto.compile(Function(lambda x: [x * i for i in range(300)]))
    before = signal.signal(signal.SIGVTALRM, lambda *_: (tmp_path / "handled").touch())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        module(X)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert (tmp_path / "handled").exists()
    assert_recorded_whole(module)


def test_a_profiler_goes_on_after_a_recording():
    def later():
        return 1

    module = stretto.compile(Block())
    with cProfile.Profile() as profiler:
        module(X)
        later()
    assert any(entry.code is later.__code__ for entry in profiler.getstats())
    assert_recorded_whole(module)


@pytest.mark.parametrize(
    "block",
    [
        torch.inference_mode,
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.autocast("cuda", enabled=False),
        lambda: torch.device("cpu"),
        lambda: torch.profiler.record_function("block"),
    ],
)
def test_pytorchs_own_blocks_are_recorded_whole_and_end(block):
    def inside(x):
        with block():
            return x + 1

    module = stretto.compile(Function(inside), strict=True)
    assert_close([module(X), module(X)], [X + 1] * 2)
    assert_recorded_whole(module)
    assert_thread_is_clean(grad=False)


def test_a_helpers_write_to_what_it_is_passed_happens_once_though_other_threads_exist():
    def advance(counts):
        counts[0] += 1

    def count(x):
        advance(totals)

    totals = [0]
    module = stretto.compile(Function(count))
    with meanwhile(int, count.__code__):
        module(X)
    assert totals == [1]


def test_an_exit_stack_is_recorded():
    """Its exit asks for the current exception, by a call that differs between versions of Python."""

    def stacked(x):
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x * 2

    module = stretto.compile(Function(stacked))
    assert torch.equal(module(X), X * 2)
    assert_recorded_whole(module)
