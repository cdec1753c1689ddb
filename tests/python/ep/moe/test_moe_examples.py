"""Runs the examples as a user would, on a small seeded checkpoint."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from local_ray import local_ray
from moe_models import build

EXAMPLES = Path(__file__).parents[4] / "examples"
PROMPTS = ["w5 w17 w3", "w60", "w8 w9 w10 w11 w12"]


@pytest.fixture
def checkpoint(tmp_path):
    """The arguments, and the lines that the whole model would print."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, model = transformers.PreTrainedTokenizerFast(tokenizer_object=words), build("qwen3")
    for each in (tokenizer, model):
        each.save_pretrained(tmp_path / "model")
    tokens = (model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=5)[0] for each in PROMPTS)
    arguments = ["--model", str(tmp_path / "model"), "--tokens", "5", "--prompts", *PROMPTS]
    return arguments, [tokenizer.decode(each) for each in tokens]


@pytest.mark.ep
def test_under_torchrun(checkpoint, tmp_path):
    arguments, lines = checkpoint
    # Ranks meet in files: torch's TCP store listens on every interface, and asks DNS for names.
    handshake = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=handshake"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *handshake, "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "moe_torchrun.py", "--init-method", f"file://{tmp_path}/store", *arguments]
    printed = subprocess.run(
        [*torchrun, "--nproc-per-node=2", *script],
        check=True,
        cwd=tmp_path,
        timeout=600,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    ).stdout
    assert all(line in printed for line in lines)


@pytest.mark.slow
def test_as_ray_actors(checkpoint, monkeypatch, capsys):
    arguments, lines = checkpoint
    monkeypatch.setattr(sys, "argv", ["moe_ray.py", *arguments])
    with local_ray():
        runpy.run_path(str(EXAMPLES / "moe_ray.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines)
