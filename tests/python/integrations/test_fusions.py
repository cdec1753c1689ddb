"""What lies between the products of today's models runs inside their kernels."""

import functools
import re

import pytest
import torch
from peft import LoraConfig

import families
import stretto
from families import decoders
from families.image_transformers import qwen_image
from support import relative_error

# Sana's attention is linear: it turns nothing, and each of its projections may take an epilogue of its own.
ROTARY = ("klein", "z-image", "qwen-image", "wan22-5b-i2v", "ltx")
DENOISERS = (*ROTARY, "sana")
GATED = r"-> (\d+)\|\1( in \w+)? \+(silu|gelu_tanh) \+mul"
TRIPLE = r"-> \d+\|\d+\|\d+"


def steps_of(module):
    return [f"{each.name} {each.detail}" for each in stretto.explain(module).operations]


@functools.cache
def denoiser_steps(name, dtype):
    pipe = families.build(name).to(dtype)
    stretto.compile(pipe.transformer, strict=True)
    families.run(name, pipe, num_inference_steps=1, output_type="latent")
    return steps_of(pipe.transformer)


def matching(steps, pattern):
    return [step for step in steps if re.search(pattern, step)]


@pytest.fixture(
    params=[pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16], ids=["fp32", "bf16"]
)
def dtype(request):
    return request.param


@pytest.mark.parametrize("name", ROTARY)
def test_queries_and_keys_turn_in_their_norms(name, dtype):
    steps = denoiser_steps(name, dtype)
    assert matching(steps, r"^rms_norm .*\+rotary$")
    assert matching(steps, "^rotary") == []


@pytest.mark.parametrize("name", ROTARY)
def test_queries_keys_and_values_are_one_product(name, dtype):
    assert matching(denoiser_steps(name, dtype), rf"^linear \[\d\d+,\d+\] {TRIPLE}")


def test_adapted_queries_keys_and_values_are_one_product_too():
    pipe = families.build("klein")
    pipe.transformer.add_adapter(
        LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False)
    )
    run = functools.partial(families.run, "klein", pipe, num_inference_steps=1, output_type="latent")
    expected = run()
    stretto.compile(pipe.transformer, strict=True)
    assert relative_error(run(), expected) < 1e-4
    assert matching(steps_of(pipe.transformer), r"-> \d+ adapted\|\d+ adapted\|\d+ adapted")


@pytest.mark.parametrize("name", ["klein", "z-image"])
def test_swiglu_is_a_twin_product(name, dtype):
    steps = denoiser_steps(name, dtype)
    assert matching(steps, GATED)
    assert matching(steps, r"^pointwise .*\+silu \+mul") == []


@pytest.mark.parametrize("name", DENOISERS)
def test_modulation_and_gated_residuals_are_epilogues(name, dtype):
    steps = denoiser_steps(name, dtype)
    # Z-Image shifts nothing, and normalises each branch before its gate.
    modulated = r"^rms_norm .*\+mul \+mul$" if name == "z-image" else r"^(layer|rms)_norm .*\+mul \+add"
    assert matching(steps, modulated)
    assert matching(steps, rf"^{'rms_norm' if name == 'z-image' else 'linear'} .*\+mul \+add")
    assert matching(steps, r"^pointwise \[\d+,\d\d+,\d+\].* \+mul \+add") == []


@pytest.mark.usefixtures("no_grad")
def test_a_modulation_that_is_chosen_for_each_token_is_an_epilogue(dtype):
    transformer = stretto.compile(qwen_image(0, zero_cond_t=True).transformer.to(dtype), strict=True)
    transformer(
        hidden_states=torch.randn(1, 40, 64, dtype=dtype),
        encoder_hidden_states=torch.randn(1, 9, 32, dtype=dtype),
        timestep=torch.tensor([0.5]),
        img_shapes=[[(1, 4, 6), (1, 4, 4)]],
    )
    assert {step.split()[0] for step in matching(steps_of(transformer), r"\+where")} == {
        "layer_norm",
        "linear",
    }


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen25_vl", "gemma2"])
def test_a_decoder_layer_fuses_its_products_and_its_rotation(name, dtype):
    encoder = stretto.compile(getattr(decoders, name)(0)["text_encoder"].to(dtype), strict=True)
    encoder(input_ids=torch.arange(2, 26)[None], attention_mask=torch.arange(24)[None] < 20)
    steps = steps_of(encoder)
    assert matching(steps, TRIPLE)
    assert matching(steps, GATED)
    assert matching(steps, r"^pointwise .*\+neg") == []
    normalises_heads = name in ("qwen3", "gemma3")
    assert bool(matching(steps, r"^rms_norm .*\+rotary_halves$")) == normalises_heads
    assert bool(matching(steps, "^rotary")) != normalises_heads
