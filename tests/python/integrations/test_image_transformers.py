"""What Qwen-Image, Z-Image and Sana need beyond their pipelines' plain calls."""

import sys

import diffusers
import pytest
import torch

import families
import stretto
from families.image_transformers import dc_ae, qwen_image
from families.parts import WIDTH
from stretto.bench.rows import ERROR_BOUNDS
from support import assert_all_native, assert_close, assert_matches_eager, eager, recordings, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
BOUNDS = {torch.float32: ERROR_BOUNDS["exact"], torch.bfloat16: 16 * torch.finfo(torch.bfloat16).eps}


def qwen_call(length, visible=None, mask_type=torch.bool):
    visible = torch.tensor(visible or [length, length])
    return {
        "hidden_states": torch.randn(2, 12, 64),
        "encoder_hidden_states": torch.randn(2, length, WIDTH),
        "encoder_hidden_states_mask": (torch.arange(length) < visible[:, None]).to(mask_type),
        "timestep": torch.rand(2),
        "img_shapes": [[(1, 3, 4)]] * 2,
    }


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64], ids=["bool", "int"])
def test_qwen_image_makes_one_recording_for_each_prompt_length(mask_type):
    transformer = stretto.compile(qwen_image(0).transformer, strict=True)
    for count, length in enumerate((5, 9), 1):
        for visible in (None, [length, 2], [1, 4]):
            assert_matches_eager(transformer, **qwen_call(length, visible, mask_type))
        assert recordings(transformer) == count
    assert_all_native(transformer)


def test_the_caches_of_diffusers_get_no_fake_tensor_and_go_on_working():
    transformer, call = stretto.compile(qwen_image(0).transformer, strict=True), qwen_call(5)
    actual = transformer(**call)

    def table():
        return transformer.pos_embed._compute_video_freqs(1, 3, 4, 0, torch.device("cpu"))

    assert type(table()) is torch.Tensor
    assert table() is table()
    assert_close(actual, eager(transformer, **call))


def test_a_table_that_eager_has_cached_is_not_baked_into_a_recording():
    transformer, call = qwen_image(0).transformer, qwen_call(5)
    before = transformer(**call).sample
    assert_close(stretto.compile(transformer, strict=True)(**call).sample, before)
    fresh = qwen_image(0).transformer
    for each in (transformer, fresh):
        each.pos_embed.neg_freqs.neg_()
    assert_close(transformer(**call), fresh(**call))
    assert relative_error(transformer(**call).sample, before) > 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("zero_cond_t", [pytest.param(False, marks=pytest.mark.slow), True])
def test_qwen_image_edit_is_native_once_its_prompt_is_encoded(monkeypatch, zero_cond_t, dtype):
    kind = diffusers.QwenImageEditPipeline
    # It resizes every picture to a million pixels.
    monkeypatch.setattr(sys.modules[kind.__module__], "calculate_dimensions", lambda *_: (64, 32, None))
    source = qwen_image(0, zero_cond_t=zero_cond_t).to(dtype)
    pipe = kind(**source.components, processor=None)
    pipe.set_progress_bar_config(disable=True)

    def run(picture):
        call = {"prompt": None, "negative_prompt": None, "image": families.picture(picture)}
        for prefix, prompts in (("", ["a fox", "two birds"]), ("negative_", ["blur", "noise"])):
            embeds, mask = source.encode_prompt(prompts)
            call |= {f"{prefix}prompt_embeds": embeds, f"{prefix}prompt_embeds_mask": mask}
        return families.run("qwen-image", pipe, **call).float()

    expected, other, frame = run(0), run(1), torch.randn(1, 3, 1, 32, 64).to(dtype)
    latents = pipe.vae.encode(frame).latent_dist.parameters
    stretto.compile(pipe, strict=True)
    assert relative_error(run(0), expected) < BOUNDS[dtype]
    assert relative_error(other, expected) > 20 * ERROR_BOUNDS["exact"]
    assert relative_error(pipe.vae.encode(frame).latent_dist.parameters, latents) < BOUNDS[dtype]
    assert_all_native(pipe)


def test_z_image_takes_and_returns_lists_of_tensors():
    transformer = stretto.compile(families.build("z-image").transformer, strict=True)
    for _ in range(2):
        pictures = [torch.randn(16, 1, 8, 6), torch.randn(16, 1, 12, 12)]
        prompts = [torch.randn(length, WIDTH) for length in (40, 7)]
        given, call = list(map(id, pictures + prompts)), (pictures, torch.rand(2), prompts)
        actual = transformer(*call).sample
        assert type(actual) is list
        assert_close(actual, eager(transformer, *call).sample)
        assert list(map(id, pictures + prompts)) == given
    assert recordings(transformer) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("size", "config"),
    [
        pytest.param((64, 48), {}, id="linear attention"),
        pytest.param((32, 24), {}, id="quadratic attention", marks=pytest.mark.slow),
        pytest.param(
            (64, 48),
            {"downsample_block_type": "pixel_unshuffle", "upsample_block_type": "pixel_shuffle"},
            id="pixel shuffles",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_dc_ae_encodes_and_decodes(size, config, dtype):
    vae, picture = dc_ae(0, **config).to(dtype), torch.randn(2, 3, *size).to(dtype)
    latents = vae.encode(picture).latent
    pixels = vae.decode(latents).sample
    stretto.compile(vae, strict=True)
    assert relative_error(vae.encode(picture).latent, latents) < BOUNDS[dtype]
    assert relative_error(vae.decode(latents).sample, pixels) < BOUNDS[dtype]
    assert_all_native(vae)
