"""Loading the gates that diffusers leaves in a checkpoint."""

import diffusers
import pytest
import torch

import families
import sparse_models
import stretto
from families import bare
from stretto.attention import load_gates


def gates(model):
    return {name: weight for name, weight in model.state_dict().items() if "to_gate_compress" in name}


def test_a_pipeline_gets_the_gates_of_the_folder_that_it_came_from(tmp_path, caplog):
    trained = families.build("wan22")
    sparse_models.add_gates(trained.transformer)
    sparse_models.add_gates(trained.transformer_2, in_block=False)
    trained.save_pretrained(tmp_path, max_shard_size="100KB")
    pipe = stretto.compile(diffusers.WanPipeline.from_pretrained(tmp_path), attention="video_sparse")
    assert "call stretto.attention.load_gates" in caplog.text
    caplog.clear()
    for each in (load_gates(pipe), load_gates(families.build("wan22"), tmp_path)):
        for name in ("transformer", "transformer_2"):
            assert len(gates(getattr(each, name))) == 4
            torch.testing.assert_close(
                gates(getattr(each, name)), gates(getattr(trained, name)), rtol=0, atol=0
            )
    stretto.compile(pipe, attention="video_sparse")
    assert "load_gates" not in caplog.text
    with pytest.raises(ValueError, match="source must be a pipeline's folder, to serve all of transformer, "):
        load_gates(pipe, tmp_path / "transformer")


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    model, weights = bare.build("wan")[0], gates(sparse_models.add_gates(bare.build("wan")[0]))
    last = "blocks.1.to_gate_compress.weight"
    (tmp_path / "broken.safetensors").write_bytes(b"not weights")
    for source, message in (
        (None, "source is needed"),
        (model.state_dict(), "it has none"),
        ({name: each for name, each in weights.items() if name != last}, f"it has no {last}"),
        (
            weights | {last: torch.zeros(3, 3)},
            r"must be floats of shape \[32, 32\]; got torch.float32 \[3, 3\]",
        ),
        (weights | {last.replace("1", "2"): weights[last]}, "no place for blocks.2"),
        (tmp_path / "broken.safetensors", "must hold .safetensors weights"),
        (tmp_path / "missing.safetensors", "must hold .safetensors weights"),
    ):
        with pytest.raises(ValueError, match=message):
            load_gates(model, source)
        assert gates(model) == {}
    with pytest.raises(TypeError, match="target must be one of WanTransformer3DModel"):
        load_gates(bare.build("flux")[0], weights)
    assert {each.dtype for each in gates(load_gates(model.bfloat16(), weights)).values()} == {torch.bfloat16}
