import re

import numpy as np
import pytest
from PIL import Image

from stretto.bench import machine
from stretto.cli import demo


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the demo as if the CPU had bf16 products, or not, and checks its figures and its picture."""

    def run(model, has_bf16):
        monkeypatch.setattr(machine, "has_products", lambda dtype: has_bf16)
        assert demo.main(["--model", str(model)]) == 0
        out = capsys.readouterr().out
        figure = {name: float(x) for name, x in re.findall(r"^([\w-]+)  +([\d.e+-]+)", out, re.MULTILINE)}
        assert figure["Speed-up"] == pytest.approx(figure["PyTorch"] / figure["Stretto"], rel=0.02, abs=0.01)
        assert 1e-4 < figure["Error"] < 3e-2
        assert figure["Native"] > 0
        assert np.asarray(Image.open("demo.png")).std() > 10
        return out

    return run


def test_the_demo_says_that_it_is_seeded_and_times_the_whole_picture(run):
    out = run("klein-tiny", has_bf16=True)
    assert "seeded weights" in out and "x the picture" in out and "against PyTorch's bf16" in out


def test_without_bf16_products_the_demo_says_that_pytorch_runs_in_float32(run):
    out = run("tiny", has_bf16=False)
    assert "no bf16 products" in out and "against PyTorch's fp32" in out


def test_a_checkpoint_is_timed_by_its_steps_alone(run, tiny_folder):
    out = run(tiny_folder, has_bf16=True)
    assert "in 20 steps" in out and "seeded" not in out and "x the picture" not in out
