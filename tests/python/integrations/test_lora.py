"""Adapters through their whole life, and strengths that change between calls."""

import copy
import gc
import weakref

import diffusers
import peft
import pytest
import torch

import families
import stretto
from families.parts import model
from loras import load
from stretto.bench.rows import ERROR_BOUNDS
from stretto.capture import cache
from stretto.capture.replay.recording import Recording
from support import eager, recordings, relative_error
from twins import TOLERANCE, Twins

pytestmark = pytest.mark.usefixtures("no_grad")
LATENT = {"output_type": "latent"}
SWEEP = (0.5, 0.0, 1.0, 1.3, 0, 1)


def strengths_in(pipe):
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    return [layer.scaling for part in parts for layer in part.modules() if hasattr(layer, "lora_A")]


@pytest.mark.parametrize("compile_first", [True, False])
def test_every_stage_of_an_adapters_life_gives_eagers_image(compile_first):
    twins = Twins("sdxl") if compile_first else Twins("sdxl", load("a", 1))
    twins.check(**LATENT)
    stages = [
        load("b", 2, rank=8, alpha=4),
        lambda pipe: pipe.set_adapters(["a", "b"], [0.7, {"unet": {"up": 0.2}, "text_encoder": 1.2}]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.fuse_lora(adapter_names=["a"], lora_scale=0.5),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.delete_adapters("a"),
        lambda pipe: (pipe.fuse_lora(lora_scale=2, safe_fusing=True), pipe.unload_lora_weights()),
    ]
    for change in [load("a", 1), *stages] if compile_first else stages[:2]:
        twins.check_effect(change, **LATENT)
    assert twins.python_forwards == set()


def test_an_adapter_that_makes_a_tensor_of_its_strength_is_recorded_whole():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    peft.inject_adapter_in_model(peft.LoHaConfig(r=2, target_modules=["0"], init_weights=False), layers)
    x = torch.randn(3, 8)
    stretto.compile(layers.eval(), strict=True)
    for strength in (0.5, 40.0):
        layers[0].scaling["default"] = strength
        assert relative_error(layers(x), eager(layers, x)) < TOLERANCE
    assert recordings(layers) == 1


@pytest.mark.parametrize(
    ("family", "carrier"),
    [("sdxl", "cross_attention_kwargs"), ("flux", "joint_attention_kwargs"), ("wan", "attention_kwargs")],
)
def test_sweeping_a_lora_records_nothing_and_leaves_what_eager_leaves(family, carrier):
    twins = Twins(family, load("a", 1))
    twins.check(**LATENT)
    before = twins.recordings
    for value in SWEEP[:4]:
        twins.check_effect(lambda pipe: pipe.set_adapters("a", 0.9), **LATENT, **{carrier: {"scale": value}})
        assert strengths_in(twins.compiled) == strengths_in(twins.eager)  # a scale of 0 resets them
    for value in SWEEP[:3]:
        twins.check_effect(lambda pipe, value=value: pipe.set_adapters("a", value), **LATENT)
    assert (twins.recordings, twins.python_forwards) == (before, set())


def test_a_failed_call_leaves_the_strengths_as_they_were():
    twins = Twins("sd15", load("a", 1))
    with pytest.raises(RuntimeError):
        twins.compiled.unet(
            torch.ones(1, 5, 8, 8), 1, torch.ones(1, 7, 32), cross_attention_kwargs={"scale": 2}
        )
    assert strengths_in(twins.compiled) == strengths_in(twins.eager)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_hot_swap_records_nothing(prepared):
    twins = Twins("sd15")
    if prepared:
        twins.apply(lambda pipe: pipe.enable_lora_hotswap(target_rank=8, check_compiled="ignore"))
    twins.check(load("a", 1, text=False), **LATENT)
    before = twins.recordings
    twins.check_effect(load("a", 2, hotswap=True, text=False, rank=6 if prepared else 4, alpha=2), **LATENT)
    twins.check_effect(cross_attention_kwargs={"scale": 0.5}, **LATENT)
    twins.check_effect(lambda pipe: pipe.set_adapters("a", 1.5), **LATENT)
    assert (twins.recordings, twins.python_forwards) == (before, set())


def test_dora_is_replayed_whole_with_a_live_strength():
    twins = Twins("sd15")
    twins.check(**LATENT)
    twins.check_effect(load("a", 1, dora=True), **LATENT)
    assert any("lora_magnitude_vector" in name for name, _ in twins.compiled.unet.named_parameters())
    before = twins.recordings
    twins.check_effect(lambda pipe: pipe.set_adapters("a", 0.3), **LATENT)
    assert (twins.recordings, twins.python_forwards) == (before, set())
    twins.check(lambda pipe: pipe.fuse_lora(), **LATENT)


def unet_inputs(dtype=torch.float32):
    return torch.randn(2, 4, 8, 8).to(dtype), 500, torch.randn(2, 7, 32).to(dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_adapters_are_right_at_every_precision_even_when_frozen(dtype):
    pipe, inputs = families.build("sd15").to(dtype), unet_inputs(dtype)
    own = {torch.float32: 0, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]  # eager's own error
    wide = (inputs[0].float(), inputs[1], inputs[2].float())
    changes = [
        load("a", 1, text=False),
        lambda pipe: pipe.set_adapters("a", -1),
        load("a", 2, text=False, hotswap=True),
        lambda pipe: (pipe.fuse_lora(lora_scale=-1), pipe.unload_lora_weights()),
        lambda pipe: (load("b", 3, text=False)(pipe), pipe.fuse_lora(), pipe.unload_lora_weights()),
    ]
    precisions = list(ERROR_BOUNDS)
    twins = [stretto.compile(copy.deepcopy(pipe), precision=p, freeze=p != "exact") for p in precisions]
    last = pipe.unet(*inputs).sample.float()
    for change in changes:
        for each in (pipe, *twins):
            change(each)
        truth = copy.deepcopy(pipe.unet).float()(*wide).sample
        assert relative_error(truth, last) > 0.1
        for precision, twin in zip(precisions, twins, strict=True):
            assert relative_error(twin.unet(*inputs).sample.float(), truth) < max(
                own, ERROR_BOUNDS[precision]
            )
        last = truth


def test_freezing_drops_what_it_kept_when_only_values_show_a_fused_lora():
    pipe, inputs = stretto.compile(families.build("sd15"), precision="fast", freeze=True), unet_inputs()
    for _ in range(2):
        pipe.unet(*inputs)
    assert recordings(pipe.unet) == 1
    load("a", 1)(pipe)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.unet(*inputs)
    assert recordings(pipe.unet) == 2


def live_recordings():
    gc.collect()
    return sum(type(each) is Recording for each in gc.get_objects())


@pytest.mark.parametrize("swaps", [cache.MAX_VARIANTS + 2, pytest.param(100, marks=pytest.mark.slow)])
def test_swaps_leave_no_drift_no_garbage_and_no_fallback(swaps):
    pipe, inputs = stretto.compile(families.build("sd15"), strict=True), unet_inputs()
    others = live_recordings()
    plain = pipe.unet(*inputs).sample
    dead = []
    for swap in range(swaps):
        load("style", swap, text=False, alpha=1 + swap / 50)(pipe)
        assert relative_error(pipe.unet(*inputs).sample, eager(pipe.unet, *inputs).sample) < TOLERANCE
        dead += [weakref.ref(weight) for name, weight in pipe.unet.named_parameters() if "lora_" in name]
        pipe.unload_lora_weights()
    assert torch.equal(pipe.unet(*inputs).sample, plain)
    assert live_recordings() - others <= cache.MAX_SIGNATURES
    assert not any(weight() is not None for weight in dead)


def test_an_upcast_vae_records_nothing_new_per_image():
    pipe = stretto.compile(families.build("sdxl").to(torch.float16))
    assert pipe.vae.config.force_upcast
    first = families.run("sdxl", pipe)
    before = recordings(pipe)
    assert torch.equal(families.run("sdxl", pipe), first)
    assert (recordings(pipe), pipe.vae.dtype) == (before, torch.float16)


@pytest.mark.parametrize("guess_mode", [False, True])
@pytest.mark.parametrize("family", ["controlnet", "controlnets"])
def test_sweeping_a_controlnet_records_nothing(family, guess_mode):
    twins, call = Twins(family), LATENT | {"guess_mode": guess_mode}
    twins.check(**call)
    before = twins.recordings
    for value in (0.0, 1.0, 0.3):
        scale = value if family == "controlnet" else [value, 1 - value]
        twins.check_effect(controlnet_conditioning_scale=scale, **call)
    twins.check_effect(control_guidance_start=0.2, control_guidance_end=1.0, **call)
    assert (twins.recordings, twins.python_forwards) == (before, set())


def test_a_group_of_controlnets_takes_a_lora_scale_without_recording():
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "joint_attention_dim": 8,
        "axes_dims_rope": (2, 2, 4),
    }
    sizes |= {
        "num_layers": 1,
        "num_single_layers": 1,
        "in_channels": 4,
        "num_mode": 2,
        "pooled_projection_dim": 8,
    }
    nets = [model(diffusers.FluxControlNetModel, seed, **sizes) for seed in range(2)]
    group = stretto.compile(diffusers.FluxMultiControlNetModel(nets))
    x, text = torch.randn(1, 4, 4), torch.randn(1, 3, 8)
    rest = (text, text[:, 0], torch.ones(1), torch.rand(4, 3), torch.zeros(3, 3))
    for value in SWEEP:
        args, kwargs = (
            (x, [x, -x], [torch.tensor([0])] * 2, [value, 0.5], *rest),
            {"joint_attention_kwargs": {"scale": value}, "return_dict": False},
        )
        ours, theirs = group(*args, **kwargs), eager(group, *args, **kwargs)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert recordings(group) == 1


@pytest.mark.parametrize("several", [False, True])
def test_sweeping_a_t2i_adapter_records_nothing(several):
    def add_another(pipe):
        pipe.adapter = diffusers.MultiAdapter([pipe.adapter, families.build("t2i-adapter", 1).adapter])

    twins = Twins("t2i-adapter", add_another) if several else Twins("t2i-adapter")
    call = LATENT | ({"image": [families.picture(0), families.picture(1)]} if several else {})
    counts = set()
    for value in SWEEP[:5]:
        twins.check(adapter_conditioning_scale=[value, 1] if several else value, **call)
        counts.add(twins.recordings)
    assert (len(counts), twins.python_forwards) == (1, set())


def test_sweeping_an_ip_adapter_records_nothing():
    twins = Twins("ip-adapter")
    twins.check(**LATENT)
    before = twins.recordings
    for value in (*SWEEP, {"up": {"block_1": [0.0, 2.0]}}):
        twins.check_effect(lambda pipe, value=value: pipe.set_ip_adapter_scale(value), **LATENT)
    assert (twins.recordings, twins.python_forwards) == (before, set())

    twins.apply(lambda pipe: pipe.set_ip_adapter_scale(0))
    twins.check(ip_adapter_image=None, ip_adapter_image_embeds=[torch.full((2, 1, 32), torch.nan)], **LATENT)
