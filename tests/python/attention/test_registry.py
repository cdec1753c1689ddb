"""The choice of a backend, and backends from other packages."""

import logging
import re
import sys
from pathlib import Path

import pytest
import torch

import stretto
from stretto.attention import (
    Attention,
    AttentionBackend,
    add_backend,
    get_backend,
    registry,
    scaled_dot_product_attention,
)
from stretto.attention.dense import flash
from stretto.attention.dense.flash import FlashAttention
from stretto.attention.dense.sage import SageAttention
from stretto.platforms import builtin

F32, VARIABLE = torch.float32, "STRETTO_ATTENTION_BACKEND"
X = torch.randn(1, 2, 9, 16)
PORTABLE = r"native, block, sliding_tile \(lossy\), video_sparse \(lossy\)"


@pytest.fixture(autouse=True)
def _fresh(machine):
    registry.forget()
    yield
    registry.forget()


@pytest.fixture
def used(monkeypatch):
    """Gains the name of each backend with a CPU kernel that is called."""
    names, launch = [], flash.launch
    monkeypatch.setattr(flash, "launch", lambda kind, *rest: names.append(kind.name) or launch(kind, *rest))
    return names


def test_every_member_of_the_enum_is_a_backend_that_declares_its_kind():
    kinds = [stretto.current_platform.get_attention_backend_cls(each, 64, F32) for each in AttentionBackend]
    assert [each.name for each in kinds] == [str(each) for each in AttentionBackend] == registry.names()
    assert {each.name for each in kinds if each.lossy} == {"sliding_tile", "video_sparse", "sage"}
    assert {each.name for each in kinds if each.needs_grid} == {"sliding_tile", "video_sparse"}
    assert {each.name for each in kinds if each.paged} == {"block"}
    assert [type(get_backend(each)) for each in AttentionBackend] == kinds


def test_the_argument_outranks_the_variable_which_outranks_the_platform(monkeypatch, used):
    choose = stretto.current_platform.get_attention_backend_cls
    assert (choose(None, 64, F32).name, choose(None, 64, torch.float64).name) == ("flash", "native")
    scaled_dot_product_attention(X, X, X)
    monkeypatch.setenv(VARIABLE, " SAGE")
    assert (choose(None, 64, F32).name, choose("flash", 64, F32).name) == ("sage", "flash")
    for backend in (None, AttentionBackend.FLASH, "native"):
        scaled_dot_product_attention(X, X, X, backend=backend)
    assert used == ["flash", "sage", "flash"]
    monkeypatch.setenv(VARIABLE, "flsah")
    for call in (lambda: choose(None, 64, F32), lambda: scaled_dot_product_attention(X, X, X)):
        with pytest.raises(
            ValueError, match=r"_BACKEND is 'flsah', but there are only .*work: flash, native"
        ):
            call()


def test_a_lossy_backend_is_not_chosen_even_by_a_platform_that_prefers_it():
    class Eager(builtin.Cpu):
        attention_backends = ("sage", "sliding_tile", "block", "native")

    assert Eager().get_attention_backend_cls(None, 64, F32).name == "native"


@pytest.mark.parametrize("name", ["block", "sliding_tile", "video_sparse"])
def test_a_variable_that_names_another_kind_leaves_dense_calls_exact(name, monkeypatch, used, caplog):
    monkeypatch.setenv(VARIABLE, name)
    assert stretto.current_platform.get_attention_backend_cls(None, 64, F32).name == name
    scaled_dot_product_attention(X, X, X)
    assert used == ["flash"] and not caplog.records
    with pytest.raises(
        ValueError, match=rf"get_backend\('{name}'\) gives.* work: flash, native, sage \(lossy\)$"
    ):
        scaled_dot_product_attention(X, X, X, backend=name)


def test_a_call_that_the_variables_backend_cannot_take_gets_the_default_and_one_warning(monkeypatch, caplog):
    monkeypatch.setenv(VARIABLE, "sage")
    x = X.double()
    with caplog.at_level(logging.WARNING, "stretto"):
        assert all(scaled_dot_product_attention(x, x, x).dtype is torch.float64 for _ in range(2))
    (record,) = caplog.records
    assert "not torch.float64" in record.message and record.message.endswith("Such calls use native")
    with pytest.raises(ValueError, match=r"backend is 'sage', but .*not torch\.float64.*would work: native$"):
        scaled_dot_product_attention(x, x, x, backend="sage")


@pytest.mark.parametrize("extra", [{}, {"dropout_p": 0.1}, {"dropout_p": 0.1, "softcap": 1.0}])
def test_a_misspelt_name_is_an_error_whatever_would_have_run(extra):
    with pytest.raises(ValueError, match="is 'flsah', but there are only"):
        scaled_dot_product_attention(X, X, X, backend="flsah", **extra)


@pytest.mark.parametrize(
    ("platform", "selected", "size", "dtype", "said"),
    [
        (
            "npu",
            AttentionBackend.FLASH,
            64,
            F32,
            f"'flash', but the npu platform does not .*work: {PORTABLE}$",
        ),
        ("cpu", "flash", 64, torch.float64, rf"not torch\.float64\. .* would work: {PORTABLE}$"),
        ("mps", None, 64, torch.float64, r"would work: none; the platform computes in torch\.float32"),
        ("cpu", None, 0, F32, "head_size must be a whole number, 1 or more; got 0"),
        ("cpu", None, 64, "float32", "dtype must be a torch.dtype; got 'float32'"),
        ("cpu", 3, 64, F32, "selected must be a backend's name; got 3"),
    ],
)
def test_a_refusal_lists_what_would_work(platform, selected, size, dtype, said):
    with pytest.raises((ValueError, TypeError), match=said):
        builtin.BUILT_IN[platform]().get_attention_backend_cls(selected, size, dtype)


@pytest.mark.parametrize("platform", builtin.BUILT_IN.values())
def test_every_platform_has_the_paged_and_sparse_backends(platform):
    for name in ("native", "block", "sliding_tile", "video_sparse"):
        assert platform().get_attention_backend_cls(name, 128, torch.float16).name == name


def test_a_backends_declared_limits_decide(monkeypatch):
    assert SageAttention.why_unsupported("cuda", 64, F32) == "it runs on cpu, not on cuda"
    monkeypatch.setattr(FlashAttention, "max_head_size", 128)
    chosen = [builtin.Cpu().get_attention_backend_cls(None, size, F32).name for size in (128, 129)]
    assert chosen == ["flash", "native"]


MEAN = """
from stretto.attention import Attention

class Mean(Attention):
    name, lossy, features = NAME, True, frozenset({"causal"})

    def __call__(self, query, key, value, *, scale=None, is_causal=False):
        return value.mean(-2, keepdim=True).expand_as(query) + is_causal
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    modules = []

    def install(name, source):
        module = f"attention_plugin_{name}"
        info = tmp_path / f"plugins/{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[stretto.attention_backends]\n{name} = {module}:Mean\n")
        (info.parent / f"{module}.py").write_text(f"NAME = {name!r}\n{source}")
        monkeypatch.syspath_prepend(info.parent)
        modules.append(module)

    yield install
    for each in modules:
        sys.modules.pop(each, None)


def test_a_package_adds_a_backend_which_is_imported_when_named(plugin, monkeypatch):
    plugin("mean", MEAN)
    scaled_dot_product_attention(X, X, X)
    assert "mean" in registry.names() and "attention_plugin_mean" not in sys.modules
    mean = X.mean(2, keepdim=True).expand_as(X)
    torch.testing.assert_close(
        scaled_dot_product_attention(X, X, X, is_causal=True, backend="mean"), mean + 1
    )
    with pytest.raises(ValueError, match=r"lacks the features mask, window\. .* work: flash, native, sage"):
        scaled_dot_product_attention(X, X, X, torch.zeros(9, 9), backend="mean", window=(1, 1))
    assert stretto.current_platform.get_attention_backend_cls(None, 16, F32).name == "flash"
    monkeypatch.setenv(VARIABLE, "mean")
    torch.testing.assert_close(scaled_dot_product_attention(X, X, X), mean)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import no_such_module", "raised ModuleNotFoundError.*uninstall attention_plugin_broken"),
        ("raise SystemExit(3)", "raised SystemExit"),
        ("class Mean: name = NAME", "must be a subclass of stretto.attention.Attention"),
        (MEAN + "Mean.name = 'other'", "`name` must be 'broken'; got 'other'"),
        (MEAN + "Mean.features = 'mask'", "`features` of broken must be a collection of str"),
        (MEAN + "Mean.why_unsupported = lambda *_: 1 / 0", "why_unsupported raised ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_costs_only_itself(plugin, source, said):
    plugin("broken", source)
    plugin("mean", MEAN)
    with pytest.raises(ValueError, match=f"{said}.*would work: flash"):
        get_backend("broken")
    assert [get_backend(name).name for name in ("mean", "flash")] == ["mean", "flash"]


def test_a_taken_name_can_be_had_only_for_other_devices():
    def define(name, device_types):
        return add_backend(type("Mine", (Attention,), {"name": name, "device_types": device_types}))

    for name, devices in (("flash", None), ("flash", ("cpu", "npu")), ("native", ("npu",))):
        with pytest.raises(ValueError, match=f"{name} is the name of stretto.attention"):
            define(name, devices)
    with pytest.raises(ValueError, match="must be of small letters"):
        define("My name", None)
    define("flash", ("npu",))
    again = define("flash", ("npu",))
    assert builtin.Npu().get_attention_backend_cls("flash", 64, F32) is again
    assert builtin.Npu().get_attention_backend_cls(None, 64, F32).name == "native"
    assert builtin.Cpu().get_attention_backend_cls("flash", 64, F32) is FlashAttention


@pytest.mark.parametrize("page", ["attention.md", "paged-attention.md"])
def test_the_manuals_samples_run(page):
    manual = (Path(__file__).parents[3] / "docs" / page).read_text()
    samples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert samples
    for sample in samples:
        names = {"__name__": "sample"}
        exec(sample, names)
        assert names["out"].isfinite().all()
