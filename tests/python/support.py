"""Shared by the tests of the compiler."""

import resource
from contextlib import contextmanager

import torch
from torch import nn

import stretto
from stretto.capture import installation
from stretto.capture.replay.options import Options
from stretto.capture.trace import thread_state


class Function(nn.Module):
    """A module whose forward is `function`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Block(nn.Module):
    """Two layers, for subclasses to put Python around."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)
        self.eval()

    def forward(self, x):
        return self.second(self.first(x).relu())


def compile_on(module, native):
    installation.install(module, Options(native=native))
    return module


def eager(module, *args, **kwargs):
    """What the module gives now, with its present weights and state, in plain PyTorch."""
    wrappers = [(each, each.options) for each in installation.find(module)]
    try:
        for each, _ in wrappers:
            each.options = None
        return module(*args, **kwargs)
    finally:
        for each, options in wrappers:
            each.options = options


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def assert_matches_eager(module, *args, **kwargs):
    assert_close(module(*args, **kwargs), eager(module, *args, **kwargs))


def assert_all_native(target):
    report = stretto.explain(target)
    assert report.fallbacks == []
    assert report.recordings > 0
    assert report.native_fraction == 1


def assert_thread_is_clean(grad=True):
    """No call has left any of its modes on this thread."""
    assert torch.is_grad_enabled() is grad and not torch.is_inference_mode_enabled()
    assert torch.is_autocast_cache_enabled()
    assert (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()) == (0, 0)
    assert not (
        thread_state.passing_through() or thread_state.after_graph_break() or thread_state.lock._is_owned()
    )
    assert (thread_state.recorder(), thread_state.step_precision()) == (None, None)


@contextmanager
def room_on_disk(size):
    """As on a full disk, a write beyond `size` bytes is cut short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def reasons(target):
    return " | ".join(fallback.reason for fallback in stretto.explain(target).fallbacks)


def assert_recorded_whole(target):
    report = stretto.explain(target)
    assert [o.name for o in report.operations if o.detail == "Python forward"] == [], reasons(target)
    assert report.recordings == 1


def replays(target):
    """How many calls a graph of the device's has served."""
    return sum(each.calls for each in stretto.explain(target).operations if each.name == "graph replay")


def native_steps(target):
    return {each.name for each in stretto.explain(target).operations if each.native}


def recordings(target):
    return stretto.explain(target).recordings
