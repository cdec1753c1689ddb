"""Logging."""

import logging

import pytest
import torch

import stretto
from support import Block


@pytest.fixture(autouse=True)
def _reset_level():
    yield
    logging.getLogger("stretto").setLevel(logging.NOTSET)


def test_nothing_is_logged_by_default(caplog, no_grad, monkeypatch):
    monkeypatch.delenv("STRETTO_LOG", raising=False)
    stretto.compile(Block())(torch.randn(2, 8))
    assert caplog.messages == []


def test_debug_shows_the_graph_and_the_plan(caplog, no_grad, monkeypatch):
    monkeypatch.setenv("STRETTO_LOG", "Debug")
    stretto.compile(Block())(torch.randn(2, 8))
    graph, plan = caplog.messages[-1].split("its plan:")
    assert "recorded Block" in caplog.messages[0]
    assert "first.weight" in graph
    assert "linear" in plan


def test_a_bad_level_is_named_and_changes_nothing(monkeypatch):
    monkeypatch.setenv("STRETTO_LOG", "loud")
    module = Block()
    with pytest.raises(ValueError, match=r"STRETTO_LOG must be one of debug, info.*got 'loud'"):
        stretto.compile(module)
    assert "forward" not in vars(module)
