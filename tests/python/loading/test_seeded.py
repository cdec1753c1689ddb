import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from stretto.loading import seeded
from stretto.loading.architectures import architecture


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters())


def test_weights_depend_on_the_seed_alone():
    first = flat(seeded.build_unet("tiny", 1))
    torch.manual_seed(123)
    assert torch.equal(first, flat(seeded.build_unet("tiny", 1)))
    assert not torch.equal(first, flat(seeded.build_unet("tiny", 2)))


def test_no_parameter_keeps_a_constant_initial_value():
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.LayerNorm(8))
    nn.init.zeros_(module[0].weight)
    seeded.seed_weights(module)
    assert all(parameter.std() > 0.01 for parameter in module.parameters())
    assert module[1].weight.min() > 0.5


def test_layout_and_dtype_do_not_change_the_values():
    plain = seeded.seed_weights(nn.Conv2d(4, 8, 3))
    other = seeded.seed_weights(nn.Conv2d(4, 8, 3).to(torch.float64, memory_format=torch.channels_last))
    assert torch.equal(plain.weight.double(), other.weight)


@torch.no_grad()
def test_the_unet_is_well_conditioned():
    unet = seeded.build_unet("tiny")
    sample, context = torch.randn(2, 4, 8, 8), torch.randn(2, 77, 32)
    single = unet(sample, 500, context).sample
    double = unet.double()(sample.double(), 500, context.double()).sample
    assert 0.1 < single.std() < 10
    assert (single - double).norm() / double.norm() < 1e-5


@pytest.mark.parametrize(
    ("model", "counts"),
    [("sd15", (859_520_964, 83_653_863, 123_060_480)), ("sd21", (865_910_724, 83_653_863, 340_387_840))],
)
def test_architectures_have_the_published_parameter_counts(model, counts):
    configs = architecture(model)
    with torch.device("meta"):
        modules = (
            UNet2DConditionModel.from_config(configs.unet),
            AutoencoderKL.from_config(configs.vae),
            CLIPTextModel(CLIPTextConfig(**configs.text_encoder)),
        )
    assert tuple(sum(p.numel() for p in module.parameters()) for module in modules) == counts


def test_the_tokenizer_tells_prompts_apart_and_knows_every_script():
    tokenizer = seeded.build_tokenizer()
    assert tokenizer("a fox").input_ids != tokenizer("a box").input_ids
    assert tokenizer.unk_token_id not in tokenizer("狐 🦊").input_ids[:-1]


def test_a_half_pipeline_has_the_rounded_weights_of_the_whole_one():
    whole, half = (seeded.build_klein(dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    for name in ("transformer", "vae", "text_encoder"):
        assert torch.equal(flat(getattr(whole, name)).bfloat16(), flat(getattr(half, name)))
    assert half.text_encoder.model.rotary_emb.inv_freq.dtype == torch.get_default_dtype() == torch.float32


def test_an_unknown_model_is_named():
    with pytest.raises(ValueError, match="sd15, sd21, tiny; got 'sd3'"):
        seeded.build_pipeline("sd3")
