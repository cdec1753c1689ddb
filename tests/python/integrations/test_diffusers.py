"""Small Stable Diffusion models and pipelines against eager."""

import copy

import pytest
import torch
from diffusers import (
    StableDiffusionImg2ImgPipeline,
    StableDiffusionInpaintPipeline,
    StableDiffusionPipeline,
    UNet2DModel,
)
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from peft import LoraConfig

import stretto
from stretto.loading.seeded import build_pipeline, build_text_encoder, build_unet, build_vae, seed_weights
from support import assert_all_native, compile_on, eager, reasons, recordings, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
TOLERANCE = 1e-4


def make_pipeline(version=1):
    pipe = build_pipeline("tiny")
    if version == 2:
        pipe.unet = build_unet(use_linear_projection=True, upcast_attention=True, attention_head_dim=[2, 4])
        pipe.text_encoder = build_text_encoder(hidden_act="gelu", eos_token_id=pipe.tokenizer.eos_token_id)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, **options):
    generator = torch.Generator().manual_seed(1)
    options = {"num_inference_steps": 2, "output_type": "pt", **options}
    return pipe("a red fox", generator=generator, **options).images


def unet_inputs(timestep=None):
    return torch.randn(2, 4, 8, 8), torch.tensor(981) if timestep is None else timestep, torch.randn(2, 7, 32)


def check(module, *args, **kwargs):
    result = module(*args, **kwargs)[0]
    assert relative_error(result, eager(module, *args, **kwargs)[0]) < TOLERANCE
    return result


@pytest.mark.parametrize("version", [1, 2])
def test_text_to_image_at_any_size_batch_and_guidance(version):
    pipe = make_pipeline(version)
    calls = [
        {},
        {"height": 72, "width": 40, "num_images_per_prompt": 3},
        {"guidance_scale": 1, "clip_skip": 1},
    ]
    if not hasattr(pipe.text_encoder, "text_model"):  # diffusers' clip_skip needs it
        del calls[-1]["clip_skip"]
    expected = [generate(pipe, **options) for options in calls]
    assert stretto.compile(pipe, strict=True) is pipe
    for options, image in zip(calls, expected, strict=True):
        assert relative_error(generate(pipe, **options), image) < TOLERANCE
    assert_all_native(pipe)
    assert recordings(pipe.unet) == len(calls)
    assert {o.component for o in stretto.explain(pipe).operations} == {"text_encoder", "unet", "vae"}

    before = recordings(pipe)
    generate(pipe, guidance_scale=3, num_inference_steps=3)
    assert recordings(pipe) == before
    assert torch.equal(generate(stretto.restore(pipe)), expected[0])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("task", ["image", "inpaint", "inpainting model"])
def test_image_to_image_and_inpainting(task, version):
    components = make_pipeline(version).components
    options = {"image": torch.rand(1, 3, 56, 40), "strength": 1.0}
    if task != "image":
        options |= {"mask_image": (torch.rand(1, 1, 56, 40) > 0.5).float(), "height": 56, "width": 40}
    if task == "inpainting model":
        components["unet"] = build_unet(in_channels=9, use_linear_projection=version == 2)
    kind = StableDiffusionImg2ImgPipeline if task == "image" else StableDiffusionInpaintPipeline
    pipe = kind(**components, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    expected = generate(pipe, **options)
    assert relative_error(generate(stretto.compile(pipe, strict=True), **options), expected) < TOLERANCE
    assert_all_native(pipe)
    assert recordings(pipe.vae) == 4  # the encoder, the decoder and the convolution beside each


def test_the_unet_on_both_back_ends(native):
    unet = compile_on(build_unet(), native)
    check(unet, *unet_inputs(), encoder_attention_mask=(torch.arange(7) < 5).expand(2, 7).long())
    assert stretto.explain(unet).native_fraction == float(native)


def test_python_timesteps_are_inputs():
    unet = stretto.compile(build_unet(), strict=True)
    for timestep in (981, 1, 500.25, 3.5):
        check(unet, *unet_inputs(timestep))
    assert recordings(unet) == 2


def test_the_unconditional_unet_truncates_python_timesteps_as_eager_does():
    unet = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        downsample_padding=0,
    )
    stretto.compile(seed_weights(unet).eval(), strict=True)
    for timestep in (7, 500.75):
        check(unet, torch.randn(1, 3, 8, 8), timestep=timestep)
    assert recordings(unet) == 1


def test_vae_forward_tiling_and_sampling():
    vae = stretto.compile(build_vae())
    image = torch.randn(1, 3, 32, 32)
    check(vae, image)
    vae.enable_tiling()
    latents = torch.randn(1, 4, 10, 8)
    tiled = vae.decode(latents).sample
    assert_all_native(vae)
    sampled = vae(image, sample_posterior=True, generator=torch.Generator().manual_seed(2)).sample

    stretto.restore(vae)
    assert relative_error(tiled, vae.decode(latents).sample) < TOLERANCE
    expected = vae(image, sample_posterior=True, generator=torch.Generator().manual_seed(2)).sample
    assert relative_error(sampled, expected) < TOLERANCE


def test_stock_processors_are_recorded_and_custom_ones_really_run():
    class Counting(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            seen.append(type(hidden_states))
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)

    seen = []
    unet = stretto.compile(build_unet())
    unet.set_attn_processor(AttnProcessor())
    check(unet, *unet_inputs())
    unet.set_attention_slice(1)
    check(unet, *unet_inputs())
    assert_all_native(unet)
    unet.mid_block.attentions[0].transformer_blocks[0].attn1.set_processor(Counting())
    check(unet, *unet_inputs())
    assert seen == [torch.Tensor] * 2
    assert "custom attention processor Counting" in reasons(unet)


def test_freeu_takes_effect():
    unet, inputs = stretto.compile(build_unet()), unet_inputs()
    plain = check(unet, *inputs)
    unet.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)
    assert relative_error(check(unet, *inputs), plain) > 0.01
    assert recordings(unet) == 2


@pytest.mark.parametrize("compile_first", [True, False])
def test_lora_gives_the_right_result_through_its_whole_life(compile_first):
    unet, inputs = build_unet(), unet_inputs()
    base = check(stretto.compile(unet) if compile_first else unet, *inputs)
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v", "conv1"], init_lora_weights=False))
    if not compile_first:
        stretto.compile(unet)
    adapted = check(unet, *inputs)
    assert relative_error(adapted, base) > 0.01
    assert relative_error(check(unet, *inputs, cross_attention_kwargs={"scale": 0.5}), adapted) > 0.01
    unet.set_adapters("default", 0.25)
    weak = check(unet, *inputs)
    assert relative_error(weak, adapted) > 0.01
    unet.fuse_lora()
    unet.unload_lora()
    assert relative_error(check(unet, *inputs), weak) < TOLERANCE
    assert_all_native(unet)


def test_a_callback_can_change_weights_between_steps():
    def halve(pipe, step, timestep, tensors):
        pipe.unet.conv_out.weight.data *= 0.5
        return tensors

    expected = generate(make_pipeline(), callback_on_step_end=halve)
    actual = generate(stretto.compile(make_pipeline(), strict=True), callback_on_step_end=halve)
    assert relative_error(actual, expected) < TOLERANCE


def test_a_compiled_pipeline_can_be_saved_and_copied(tmp_path):
    pipe = stretto.compile(make_pipeline(), strict=True)
    image = generate(pipe)
    pipe.save_pretrained(tmp_path)
    loaded = StableDiffusionPipeline.from_pretrained(tmp_path)
    assert relative_error(generate(loaded), image) < TOLERANCE
    twin = copy.deepcopy(pipe)
    pipe.unet.conv_in.weight.zero_()
    assert torch.equal(generate(twin), image)
    assert_all_native(twin)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_unet_is_as_accurate_as_eager(dtype):
    unet = build_unet().to(dtype)
    sample, timestep, text = (x.to(dtype) if x.is_floating_point() else x for x in unet_inputs())
    truth = copy.deepcopy(unet).float()(sample.float(), timestep, text.float()).sample
    theirs = unet(sample, timestep, text).sample
    ours = stretto.compile(unet, strict=True)(sample, timestep, text).sample
    assert ours.dtype == dtype
    assert relative_error(ours.float(), truth) <= relative_error(theirs.float(), truth)
