"""A forked child can go on with what its parent has used, whatever the parent's other threads were doing."""

import gc
import multiprocessing
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional

import stretto
from stretto.base import tracing
from stretto.capture import installation
from stretto.capture.trace import thread_state
from support import Block, assert_close, eager, reasons, recordings

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hangs" if status is None else "the child has failed"


@contextmanager
def on_another_thread(work):
    thread = threading.Thread(target=torch.no_grad()(work))
    thread.start()
    try:
        yield
    finally:
        thread.join()


def module(**options):
    model = stretto.compile(nn.Sequential(nn.Linear(256, 256), nn.GELU()).eval(), **options)
    return model, lambda x: eager(model, x)


def attention():
    def on(function):
        return lambda x: function(*[x.view(1, 4, -1, 64)] * 3)

    return on(stretto.attention.scaled_dot_product_attention), on(functional.scaled_dot_product_attention)


def operator():
    weight = torch.randn(256, 256) / 16
    return lambda x: stretto.ops.linear(x, weight), lambda x: functional.linear(x, weight)


USES = pytest.mark.parametrize(
    "make",
    [module, lambda: module(freeze=True), attention, operator],
    ids=["module", "frozen module", "attention", "operator"],
)


@USES
def test_parent_and_child_both_go_on_with_all_their_threads(make):
    ours, theirs = make()

    def check(*rows):
        assert torch.get_num_threads() == 2
        for x in (torch.randn(each, 256) for each in rows):
            assert_close(ours(x), theirs(x))

    check(256)
    in_a_child(lambda: (check(256, 300), in_a_child(lambda: check(300))))
    check(256, 200)


@USES
def test_a_fork_while_another_thread_keeps_calling(make):
    ours, theirs = make()
    x, called, stop = torch.randn(256, 256), threading.Event(), threading.Event()
    expected = theirs(x)

    def keep_calling():
        while not stop.is_set():
            try:
                ours(x)
            finally:
                called.set()

    with on_another_thread(keep_calling):
        try:
            called.wait()
            for _ in range(3):
                in_a_child(lambda: assert_close(ours(x), expected))
        finally:
            stop.set()


def test_a_fork_while_another_thread_holds_the_locks(tmp_path):
    model, x = stretto.compile(Block()), torch.randn(2, 8)
    expected = model(x)
    (wrapper,) = installation.find(model)
    taken, forked = threading.Event(), threading.Event()

    def hold():
        with wrapper.stats._lock, wrapper._caches._lock, tracing._lock:
            taken.set()
            forked.wait()

    def check():
        with stretto.profile(tmp_path / "trace.json"):
            assert_close(model(x), expected)
        assert recordings(model) == 1

    with on_another_thread(hold):
        try:
            taken.wait()
            in_a_child(check)
        finally:
            forked.set()


def test_a_fork_waits_for_another_threads_recording():
    class Marking(Block):
        def forward(self, x):
            vars(self)["busy"] = True  # which a recording undoes at its end
            return super().forward(x)

    model, x, recording = Marking(), torch.randn(2, 8), threading.Event()
    model.busy = False
    stretto.compile(model)

    def pause(frame, event, _):
        if frame.f_code is Block.forward.__code__ and thread_state.recorder():
            recording.set()
            threading.Event().wait(0.3)
            raise MemoryError  # so that the real forward does not run

    def record():
        sys.settrace(pause)
        with pytest.raises(MemoryError):
            model(x)

    def check():
        assert gc.isenabled() and not model.busy
        assert_close(model(x), eager(model, x))
        assert "changes the module's Python state" in reasons(model)

    with on_another_thread(record):
        assert recording.wait(120)
        in_a_child(check)
