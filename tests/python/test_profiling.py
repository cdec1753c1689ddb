"""stretto.profile."""

import json
import os
import threading
import time

import pytest
import torch
from torch import nn

import families
import stretto
from stretto import profiling
from stretto.base import tracing
from support import Block, Function

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def read(path):
    """Each span, with the names of those around it. Fails if two overlap in part, as Perfetto would."""
    spans, stacks = [], {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "X":
            stack = stacks.setdefault(event["tid"], [])
            start, end = event["ts"], event["ts"] + event["dur"]
            while stack and stack[-1]["ts"] + stack[-1]["dur"] <= start:
                stack.pop()
            assert 0 <= start <= end
            assert not stack or stack[-1]["ts"] <= start <= end <= stack[-1]["ts"] + stack[-1]["dur"]
            spans.append(event | {"within": [each["name"] for each in stack]})
            stack.append(event)
    return spans


def of(category, spans):
    return [span for span in spans if span["cat"] == category]


def test_a_pipeline_nests_by_component_and_module_and_agrees_with_explain(path):
    pipe = stretto.compile(families.build("sd15"))
    with stretto.profile(path):
        families.run("sd15", pipe)
    spans, report = read(path), stretto.explain(pipe)
    kernels = of("kernel", spans)
    assert {span["within"][0] for span in kernels} == {"text_encoder", "unet", "vae"}
    assert ["unet", "unet.mid_block", "unet.mid_block.resnets.0"] in [span["within"][:3] for span in kernels]
    native = [each for each in report.operations if each.native]
    assert len(kernels) == sum(each.calls for each in native)
    assert sum(span["dur"] for span in kernels) == pytest.approx(
        sum(o.seconds for o in native) * 1e6, rel=0.01
    )
    flops = sum(span["args"]["GFLOP/s"] * span["dur"] * 1e3 for span in kernels)
    assert flops == pytest.approx(sum(each.flops for each in native), rel=0.02)
    assert {span["args"]["detail"] for span in kernels} == {each.detail for each in native}
    stages = [(span["within"][0], span["name"]) for span in of("compile", spans)]
    assert [stage for component, stage in stages if component == "unet"] == ["record", "plan"]


def test_a_python_forward_holds_its_children_and_fallbacks_give_their_reason(path):
    class Slow(Block):
        def forward(self, x):
            y = self.first(x)
            time.sleep(0.02)
            return self.second(y)

    module = Slow()
    module.second = Function(torch.linalg.matrix_exp)
    stretto.compile(module)
    with stretto.profile(path):
        module(torch.randn(8, 8))
    spans = read(path)
    forward, exponential, *_ = of("pytorch", spans)
    assert (forward["name"], forward["within"]) == ("Slow (PyTorch)", ["Slow"])
    assert forward["dur"] > 20_000
    assert of("kernel", spans)[0]["within"] == ["Slow", "Slow (PyTorch)", "Slow.first"]
    assert exponential["within"] == ["Slow", "Slow (PyTorch)", "Slow.second"]
    assert "no kernel for linalg_matrix_exp" in exponential["args"]["reason"]


def test_torch_compile_is_traced_by_module_too(path):
    module = torch.compile(nn.Sequential(Block()).eval(), backend="stretto")
    with stretto.profile(path):
        module(torch.randn(4, 8))
    assert of("kernel", read(path))[0]["within"] == ["Sequential", "Sequential.0", "Sequential.0.first"]


def test_each_thread_has_a_track_and_each_profile_holds_what_ran_inside_it(path):
    module, inner = stretto.compile(nn.Linear(8, 8).eval()), path.with_name("inner.json")
    call = torch.no_grad()(lambda: module(torch.randn(4, 8)))
    call()
    with stretto.profile(path):
        call()
        with stretto.profile(inner):
            thread = threading.Thread(target=call, name="worker")
            thread.start()
            thread.join()
        call()
    call()
    here = threading.get_native_id()
    assert sorted(span["tid"] == here for span in of("kernel", read(path))) == [False, True, True]
    assert [span["tid"] for span in of("kernel", read(inner))] == [thread.native_id]
    assert '"worker"' in inner.read_text()
    assert tracing.traces == ()


def test_the_trace_is_written_when_the_block_raises_or_changes_folder(path, monkeypatch):
    module = stretto.compile(Block())
    monkeypatch.chdir(path.parent)
    with pytest.raises(KeyboardInterrupt), stretto.profile(path.name):
        module(torch.randn(4, 8))
        monkeypatch.chdir(path.parent.parent)
        raise KeyboardInterrupt
    assert of("kernel", read(path))


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def fail(trace, file):
        file.write("{")
        raise OSError("disk full")

    path.write_text("old")
    monkeypatch.setattr(profiling, "_write", fail)
    with pytest.raises(OSError, match="disk full"), stretto.profile(path):
        pass
    assert (os.listdir(path.parent), path.read_text()) == ([path.name], "old")


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda folder: folder, IsADirectoryError),
        (lambda folder: f"{folder}/new/", IsADirectoryError),
        (lambda folder: folder / "missing" / "trace.json", FileNotFoundError),
        (lambda folder: folder / ("x" * 300), OSError),
        (lambda folder: None, TypeError),
    ],
)
def test_a_bad_path_fails_before_the_work(make, error, tmp_path):
    with pytest.raises(error), stretto.profile(make(tmp_path)):
        pytest.fail("the block ran")
    assert os.listdir(tmp_path) == []


def test_a_full_trace_keeps_the_first_calls_and_warns(path, monkeypatch):
    module, x = stretto.compile(nn.Linear(8, 8).eval()), torch.randn(4, 8)
    module(x)
    monkeypatch.setattr(tracing, "MAX_STEPS", 3)
    with pytest.warns(UserWarning, match="lacks the last 2 steps"), stretto.profile(path):
        for _ in range(5):
            module(x)
    assert len(of("kernel", read(path))) == 3
    assert json.loads(path.read_text())["otherData"] == {"stretto_trace_version": 1, "dropped_steps": 2}


def test_deep_modules_are_cut_off(path):
    module = nn.Linear(8, 8)
    for _ in range(50):
        module = nn.Sequential(module)
    with stretto.profile(path):
        stretto.compile(module.eval())(torch.randn(4, 8))
    assert len(of("kernel", read(path))[0]["within"]) == profiling.MAX_DEPTH
