"""Fixtures that say what computes a backend's result."""

import pytest

from stretto import _core
from stretto.attention.common import kernels, modes


@pytest.fixture
def launches(monkeypatch):
    """Gains the query of each call of a kernel."""
    queries, prepare = [], kernels.prepare

    def counting(query, *args, **kwargs):
        queries.append(query)
        return prepare(query, *args, **kwargs)

    monkeypatch.setattr(kernels, "prepare", counting)
    return queries


@pytest.fixture(params=["pytorch", *_core.supported_isas()])
def form(request, monkeypatch, launches):
    """PyTorch's operators, as on other devices, and then the kernels of each instruction set."""
    if request.param == "pytorch":
        monkeypatch.setattr(modes, "are_plain", lambda *_: False)
    else:
        monkeypatch.setenv("STRETTO_ISA", request.param)
    yield request.param
    assert bool(launches) == (request.param != "pytorch")
