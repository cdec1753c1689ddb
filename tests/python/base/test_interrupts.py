"""Ctrl-C at any moment of a call reaches the caller, and leaves the thread and the module as they were."""

import faulthandler
import gc
import itertools
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import stretto
from stretto.base import interrupts
from stretto.capture.trace import thread_state
from support import Block, assert_close, assert_thread_is_clean, eager, reasons

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_at(moment, call):
    """Sends SIGINT at the nth of the points where Python looks for signals. False if `call` has fewer."""
    points, sent = itertools.count(), []

    def hook(frame, event, _):
        if event == "call" and frame.f_code.co_name == "<genexpr>":
            return  # perhaps only to close it, where Python does not look
        if event in ("call", "c_return") and frame.f_globals is not globals() and next(points) == moment:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    gc.collect(0)  # a finalizer that ran during the call would swallow the exception
    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt:
        assert_thread_is_clean()  # while the traceback still holds its frames, as in a notebook
        return True
    finally:
        sys.setprofile(None)
    assert not sent, f"the interrupt at point {moment} was lost"
    return False


class Counting(Block):
    """Splits, after its recording has been undone."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def frozen(kind):
    return kind().requires_grad_(False)


@pytest.mark.parametrize("kind", [Block, Counting], ids=["whole", "split"])
def test_at_any_point_of_a_replay(kind):
    module = stretto.compile(frozen(kind))
    expected = module(X)
    moment = 0
    while interrupt_at(moment, lambda: module(X)):
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert torch.equal(module(X), expected)
        moment += 1
    assert moment > 100


def test_at_points_throughout_a_recording():
    stretto.compile(frozen(Block))(X)  # for what is imported and cached once
    for moment in itertools.count(0, 17):
        module = stretto.compile(frozen(Block))
        if not interrupt_at(moment, lambda: module(X)):  # noqa: B023
            break
        assert gc.isenabled()
        assert_close(module(X), eager(module, X))
        assert reasons(module) == ""
    assert moment > 1000


def test_a_recording_stops_at_its_next_operator():
    module = stretto.compile(nn.Sequential(*(Block() for _ in range(20))).eval().requires_grad_(False))
    entered = []

    def hook(frame, event, _):
        if event == "call" and frame.f_code is Block.forward.__code__:
            entered.append(signal.raise_signal(signal.SIGINT) if not entered else None)

    with pytest.raises(KeyboardInterrupt):
        sys.settrace(hook)
        try:
            module(X)
        finally:
            sys.settrace(None)
    assert len(entered) == 1


def test_a_wait_for_another_threads_recording_can_be_stopped():
    module, taken, done = stretto.compile(frozen(Block)), threading.Event(), threading.Event()
    gave_up = []

    def record_slowly():
        with thread_state.lock:
            taken.set()
            while not done.wait(0.01) and not interrupts_are_taken():
                pass
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            gave_up.append(not done.wait(120))

    def interrupts_are_taken():
        return sys._current_frames()[threading.main_thread().ident].f_code.co_name == "locked"

    thread = threading.Thread(target=record_slowly, daemon=True)
    thread.start()
    assert taken.wait(120)
    with pytest.raises(KeyboardInterrupt):
        module(X)
    done.set()
    thread.join()
    assert gave_up == [False]


def test_only_the_first_ctrl_c_waits():
    sent = []

    def stuck():
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            sent.append(True)

    with pytest.raises(KeyboardInterrupt):
        interrupts.held(stuck)
    assert len(sent) == 1


def test_the_programs_own_handlers_stay_and_run_once(tmp_path):
    received = []
    signal.signal(signal.SIGINT, lambda *_: received.append(True))
    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGINT, file, all_threads=False, chain=True)  # a handler written in C
        try:
            stretto.compile(frozen(Block))(X)
            interrupts.held(signal.raise_signal, signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert received == [True]
    assert (tmp_path / "stack").read_text().count("most recent call first") == 1


def test_a_handler_that_is_set_during_a_call_stays():
    interrupts.held(signal.signal, signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
