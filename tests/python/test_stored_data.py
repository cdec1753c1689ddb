"""What an earlier release stored still opens. `stored/` holds files that commit a203a00 wrote."""

import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import stretto
from commands import command  # noqa: F401
from stretto.attention import AttentionConfig
from support import Block, assert_all_native, assert_matches_eager

pytestmark = pytest.mark.usefixtures("no_grad")
STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["module", "module-with-attention"])
def test_an_old_pickle_runs_compiled_with_its_options(name):
    module = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert_matches_eager(each, torch.randn(3, 4))
        assert_all_native(each)
        options = each.forward.options
        assert (options.strict, options.precision, options.override is None) == (
            True,
            "fast",
            name == "module",
        )


def test_an_old_pickle_loads_before_stretto_is_imported():
    code = "import pickle, sys; assert pickle.load(sys.stdin.buffer).forward.options.override"
    with (STORED / "module-with-attention.pickle").open("rb") as file:
        subprocess.run([sys.executable, "-c", code], stdin=file, check=True)


def test_an_old_pickled_pipeline_compiles_what_is_assigned_to_it():
    pipe = pickle.loads((STORED / "pipeline.pickle").read_bytes())
    pipe.unet = Block()
    pipe.unet(torch.randn(2, 8))
    assert_all_native(pipe.unet)


def test_a_pickle_names_nothing_private():
    pipe = diffusers.DDPMPipeline(Block(), diffusers.DDPMScheduler())
    data = pickle.dumps(stretto.compile(pipe, attention=AttentionConfig("flash")), protocol=2)
    named = {argument for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {each for each in named if each.startswith("stretto")} == {"stretto unpickle"}
    twin = pickle.loads(data).unet
    assert twin.forward.options == pipe.unet.forward.options
    assert_matches_eager(twin, torch.randn(2, 8))


def test_a_pickle_of_a_later_version_is_refused():
    with pytest.raises(ValueError, match="Upgrade Stretto"):
        stretto.unpickle(3, "options", {})


def test_an_old_result_folder_resumes_without_making_anything(command, tmp_path, monkeypatch):  # noqa: F811
    """Its model has configuration and no weights, so any attempt to make a picture would fail."""
    shutil.copytree(STORED / "batch", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    status, _, printed = command("generate", *json.loads(Path("arguments.json").read_text()))
    assert (status, printed.startswith("0 to make and 2 finished")) == (0, True), printed
    assert {name: Path("out", name).read_bytes() for name in before} == before
