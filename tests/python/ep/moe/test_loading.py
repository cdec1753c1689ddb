import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

from moe_models import build, generate
from stretto import ep
from stretto.bench import memory
from stretto.ep.group import experts_of


def save(model, folder, fused, shard="20KB"):
    model.save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)
    keys = [key for file in folder.glob("*.safetensors") for key in safetensors.torch.load_file(file)]
    assert any(".experts.0." in key for key in keys) != fused
    return folder


def _load(me, family, folder):
    whole, model = build(family), ep.from_pretrained(folder, me.group)
    assert type(model) is type(whole)
    assert not model.training
    for name, wanted in whole.state_dict().items():
        own = experts_of(me.rank, me.size, len(wanted)) if ".experts." in name else range(len(wanted))
        assert torch.equal(model.state_dict()[name], wanted[own.start : own.stop])
    assert generate(model, me.rank) == generate(whole, me.rank)


@pytest.mark.parametrize(
    ("family", "fused", "size"),
    [
        ("mixtral", False, 2),
        ("deepseek", False, 3),
        ("qwen3", True, 3),
        pytest.param("qwen3", False, 1, marks=pytest.mark.ep),
        pytest.param("gpt_oss", True, 3, marks=pytest.mark.ep),
        pytest.param("mixtral", False, 8, marks=pytest.mark.ep),
        pytest.param("mixtral", True, 8, marks=pytest.mark.ep),
    ],
)
def test_each_rank_loads_its_own_experts(ranks, tmp_path, family, fused, size):
    ranks(size).run(_load, family, save(build(family), tmp_path, fused))


def _bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def _cost(me, small, large):
    """What is read through a mapping shows in the memory, and the rest in the bytes."""
    buffer = me.buffer("auto")
    ep.from_pretrained(small, buffer=buffer)
    assert memory.reset_peak()
    before = memory.peak_bytes(), _bytes_read()
    ep.from_pretrained(large, buffer=buffer)
    return memory.peak_bytes() - before[0], _bytes_read() - before[1]


@pytest.mark.ep
@pytest.mark.skipif(
    not Path("/proc/self/io").exists(), reason="the system does not count a process's reading"
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_rank_reads_and_holds_little_more_than_its_share(ranks, tmp_path, fused):
    model = build(
        "mixtral", hidden_size=128, intermediate_size=1024, num_local_experts=16, num_hidden_layers=6
    )
    share = sum(each.nbytes for name, each in model.named_parameters() if ".experts." in name) / 4
    folders = (
        save(build("mixtral"), tmp_path / "small", fused),
        save(model, tmp_path / "large", fused, "100MB"),
    )
    for peak, read in ranks(4).run(_cost, *folders):
        assert share <= read < 1.05 * share
        assert peak < 1.5 * share


def _refused(me, folders, text, options):
    with pytest.raises(Exception, match=text):
        ep.from_pretrained(folders[me.rank], buffer=me.buffer("auto"), **options)


def _converted(me, folder):
    model = ep.from_pretrained(folder, buffer=me.buffer("auto"), dtype=torch.bfloat16)
    own, name = experts_of(me.rank, me.size, 5), "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(model.get_parameter(name), build("mixtral").get_parameter(name)[own].bfloat16())
    return {each.dtype for each in model.parameters()}


def test_options_reach_transformers_and_a_bad_checkpoint_fails_on_all_ranks(ranks, tmp_path):
    good, gap, none = (
        save(build("mixtral"), tmp_path / name, False, "1GB") for name in ("good", "gap", "none")
    )
    tensors = safetensors.torch.load_file(good / "model.safetensors")
    for folder, lost in ((gap, "experts.3.w3"), (none, "w2")):
        kept = {key: value for key, value in tensors.items() if lost not in key}
        safetensors.torch.save_file(kept, folder / "model.safetensors")
    ranks(2).run(_refused, [good, gap], r"w3.weight for experts 0\.\.4; it lacks 3", {})
    ranks(2).run(_refused, [none, good], "nothing for model.layers.0.mlp.experts.down_proj", {})
    ranks(2).run(_refused, [good, good], "does not take tp_plan", {"tp_plan": "auto"})
    assert ranks(2).run(_converted, good) == [{torch.bfloat16}] * 2
