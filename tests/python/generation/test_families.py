"""`stretto generate` on saved pipelines of every family, against plain diffusers."""

import functools
import inspect
import os
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import families
import sparse_models
from families.parts import model
from families.unets import build_controlnet
from stretto.generation import media
from stretto.loading import pipelines, seeded

PROMPT = ("--prompt", "a red fox")
SMALL = {"width": 96, "height": 64}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        families.build(name).save_pretrained(path)
        return path

    return folder


@pytest.fixture
def pictures():
    made = [families.picture(seed, 96, 64) for seed in range(3)]
    for index, picture in enumerate(made):
        picture.save(f"{index}.png")
    return made


@pytest.fixture
def generate(command, saved, pictures):
    return lambda name, *extra: command("generate", "--model", saved(name), "--steps", 2, "--seed", 0, *extra)


@pytest.fixture
def draws(generate, monkeypatch):
    """Checks that the command, wholly in Stretto's kernels, makes what `pipe` makes of `call`."""
    saved, save = [], media.save
    monkeypatch.setattr(media, "save", lambda *given, replace: saved.append(given) or save(*given))

    def check(name, argv, pipe, **call):
        call = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)} | call
        torch.manual_seed(0)
        expected = pipe(**call, output_type="np")[0][0] * 255
        status, out, err = generate(name, *argv, "--explain")
        assert status == 0, err
        frames, _, fps = saved[-1]
        actual = np.array(frames if fps else Image.open("out.png"))
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < 0.6
        assert "Nothing was left to PyTorch" in out
        return err

    return check


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=pytest.mark.slow) for name in names]


def as_class(name, family, **components):
    takes = inspect.signature(getattr(diffusers, name).__init__).parameters
    parts = {
        key: part for key, part in families.build(family).components.items() if key in takes
    } | components
    pipe = getattr(diffusers, name)(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("name", quick(["sd21", "sdxl", "lcm", "turbo", "pixart", "sd3", "flux"], "flux"))
def test_text_to_image(draws, name):
    draws(name, (*PROMPT, "--size", "96x64"), families.build(name), prompt=PROMPT[1], **SMALL)


IMAGE_TO_IMAGE = {
    "tiny-vae": "StableDiffusionImg2ImgPipeline",
    "sdxl": "StableDiffusionXLImg2ImgPipeline",
    "lcm": "LatentConsistencyModelImg2ImgPipeline",
    "sd3": "StableDiffusion3Img2ImgPipeline",
    "flux": "FluxImg2ImgPipeline",
}


@pytest.mark.parametrize("name", quick(IMAGE_TO_IMAGE, "sdxl"))
def test_image_to_image_takes_the_pictures_size(draws, pictures, name):
    size = SMALL if name in ("sd3", "flux") else {}
    pipe = as_class(IMAGE_TO_IMAGE[name], name)
    draws(
        name,
        (*PROMPT, "--image", "0.png", 0.6),
        pipe,
        prompt=PROMPT[1],
        image=pictures[0],
        strength=0.6,
        **size,
    )


@pytest.mark.parametrize("name", quick(families.VIDEOS, "svd", "wan"))
def test_video(draws, pictures, name):
    argv, call = ["--size", "96x64", "--frames", 9, "--fps", 10], SMALL | {"num_frames": 9}
    if name in ("svd", "wan-i2v", "wan22-5b-i2v"):
        argv += ["--image", "0.png"]
        call["image"] = pictures[0]
    if name == "svd":
        call |= {"fps": 10, "decode_chunk_size": 8}
    else:
        argv += PROMPT
        call["prompt"] = PROMPT[1]
    err = draws(name, argv, families.build(name), **call)
    assert "Wrote out.mp4: 96x64, 9 frames at 10 a second" in err
    assert Path("out.mp4").read_bytes()[4:8] == b"ftyp"


def test_several_controlnets_with_a_picture_to_repaint(draws, pictures):
    nets = [build_controlnet(seeded.build_unet(), seed) for seed in range(2)]
    nets[0].save_pretrained("edges")
    nets[1].save_pretrained("depth")
    draws(
        "sd15",
        (
            *PROMPT,
            "--image",
            "2.png",
            "--controlnet",
            "edges",
            "0.png",
            0.4,
            "--controlnet",
            "depth",
            "1.png",
        ),
        as_class("StableDiffusionControlNetImg2ImgPipeline", "sd15", controlnet=nets),
        prompt=PROMPT[1],
        image=pictures[2],
        control_image=pictures[:2],
        controlnet_conditioning_scale=[0.4, 1.0],
    )


def transformer_controlnet(kind, transformer, *names):
    return model(kind, 5, num_layers=1, **{name: transformer.config[name] for name in names})


@pytest.mark.parametrize("name", quick(["sd15", "sdxl", "sd3", "flux"], "sd15"))
def test_one_controlnet(draws, pictures, name):
    base = families.build(name)
    shared = ("num_attention_heads", "attention_head_dim", "joint_attention_dim", "pooled_projection_dim")
    if name == "flux":
        names = (*shared, "num_single_layers", "axes_dims_rope")
        net = transformer_controlnet(diffusers.FluxControlNetModel, base.transformer, *names)
    elif name == "sd3":
        names = (*shared, "caption_projection_dim", "sample_size", "pos_embed_max_size")
        net = transformer_controlnet(diffusers.SD3ControlNetModel, base.transformer, *names)
    else:
        net = build_controlnet(base.unet)
    net.save_pretrained("net")
    pipe = as_class(type(base).__name__.replace("Pipeline", "ControlNetPipeline"), name, controlnet=net)
    call = {"image" if hasattr(base, "unet") else "control_image": pictures[0], **SMALL}
    argv = (*PROMPT, "--controlnet", "net", "0.png", 0.7)
    draws(name, argv, pipe, prompt=PROMPT[1], controlnet_conditioning_scale=0.7, **call)


def test_t2i_adapters_get_as_many_channels_as_they_take(draws, pictures):
    nets = [
        model(diffusers.T2IAdapter, n, in_channels=n, channels=[32, 64], num_res_blocks=1) for n in (1, 3)
    ]
    nets[0].save_pretrained("edges")
    nets[1].save_pretrained("depth")
    draws(
        "sd15",
        (*PROMPT, "--controlnet", "edges", "0.png", 0.4, "--controlnet", "depth", "1.png"),
        as_class("StableDiffusionAdapterPipeline", "sd15", adapter=nets),
        prompt=PROMPT[1],
        image=[pictures[0].convert("L"), pictures[1]],
        adapter_conditioning_scale=[0.4, 1.0],
    )


def write_lora(path, prefix, denoisers, strength, seed, **extra):
    """Writes a LoRA for the query projections, and adds what it stands for to the weights of `denoisers`."""
    generator, weights = torch.Generator().manual_seed(seed), extra
    for name, layer in denoisers[0].named_modules():
        if name.endswith("to_q"):
            down = torch.randn(4, layer.in_features, generator=generator) / 4
            up = torch.randn(layer.out_features, 4, generator=generator) / 4
            weights |= {f"{prefix}.{name}.lora_A.weight": down, f"{prefix}.{name}.lora_B.weight": up}
            for denoiser in denoisers:
                denoiser.get_submodule(name).weight.data += strength * up @ down
    save_file(weights, path)


@pytest.mark.parametrize("name", quick(["sd15", "sdxl", "sd3", "flux", "wan22", "hunyuan-video"], "sd15"))
def test_loras_stack_at_their_strengths(draws, name):
    pipe = families.build(name)
    parts = {key: part for key, part in pipe.components.items() if key.startswith(("unet", "transformer"))}
    write_lora("first.safetensors", min(parts), list(parts.values()), 1.0, 0)
    write_lora("second.safetensors", min(parts), list(parts.values()), -0.5, 1)
    argv = [*PROMPT, "--size", "96x64", "--lora", "first.safetensors", "--lora", "second.safetensors", -0.5]
    video = {"num_frames": 1} if name in families.VIDEOS else {}
    draws(name, argv + ["--frames", 1] * len(video), pipe, prompt=PROMPT[1], **SMALL, **video)


@pytest.mark.parametrize("name", ["sd15", "wan"])
def test_a_file_of_prompts_takes_the_same_options(generate, name):
    Path("prompts.txt").write_text(f"a cat\n{PROMPT[1]}")
    if name == "wan":
        extra, suffix = ("--size", "96x64", "--frames", 5), "mp4"
    else:
        build_controlnet(seeded.build_unet()).save_pretrained("net")
        write_lora("ink.safetensors", "unet", [seeded.build_unet()], 1.0, 0)
        extra, suffix = ("--lora", "ink.safetensors", 0.5, "--controlnet", "net", "0.png", 0.7), "png"
    assert generate(name, "--prompts", "prompts.txt", *extra)[0] == 0
    assert generate(name, *PROMPT, "--seed", 1, *extra)[0] == 0
    assert Path(f"out/000002.{suffix}").read_bytes() == Path(f"out.{suffix}").read_bytes()


def test_a_lora_that_does_not_fit_is_never_passed_over_in_silence(generate):
    stray = {"nowhere.to_q.lora_A.weight": torch.ones(4, 32), "nowhere.to_q.lora_B.weight": torch.ones(32, 4)}
    save_file({f"transformer.{key}": value for key, value in stray.items()}, "other.safetensors")
    status, _, err = generate("sd15", *PROMPT, "--lora", "other.safetensors")
    assert status == 1
    assert "cannot load --lora 'other.safetensors': none of its weights is for a layer" in err

    extra = {f"unet.{key}": value for key, value in stray.items()}
    write_lora("partly.safetensors", "unet", [seeded.build_unet()], 1.0, 0, **extra)
    status, _, err = generate("sd15", *PROMPT, "--lora", "partly.safetensors")
    assert status == 0
    assert "warning: --lora 'partly.safetensors' fits in part" in err


def test_hub_ids_load_from_the_hubs_cache(command, generate, saved, monkeypatch, tmp_path):
    def publish(name, folder):
        repository, commit = tmp_path / "hub" / f"models--owner--{name}", "0" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    build_controlnet(seeded.build_unet()).save_pretrained("extras")
    write_lora("extras/style.safetensors", "unet", [seeded.build_unet()], 1.0, 0)
    publish("model", saved("sd15"))
    publish("extras", "extras")
    generate(
        "sd15",
        *PROMPT,
        "--controlnet",
        "extras",
        "0.png",
        "--lora",
        "extras/style.safetensors",
        "-o",
        "a.png",
    )
    remote = ("--controlnet", "owner/extras", "0.png", "--lora", "owner/extras/style.safetensors")
    status, _, err = generate("sd15", *PROMPT, "--model", "owner/model", *remote)
    assert status == 0, err
    assert Path("out.png").read_bytes() == Path("a.png").read_bytes()

    Path("prompts.txt").write_text(PROMPT[1])
    batch = ("sd15", "--prompts", "prompts.txt", "--model", "owner/model", *remote)
    assert generate(*batch)[0] == 0
    assert "1 finished" in generate(*batch)[2]
    repository = tmp_path / "hub" / "models--owner--model"
    (repository / "snapshots" / ("0" * 40)).rename(repository / "snapshots" / ("1" * 40))
    (repository / "refs" / "main").write_text("1" * 40)
    assert "1 to make" in generate(*batch)[2]
    lora = tmp_path / "hub" / "models--owner--extras" / "snapshots" / ("0" * 40) / "style.safetensors"
    write_lora(lora, "unet", [seeded.build_unet()], 1.0, 1)
    assert "1 to make" in generate(*batch)[2]


@pytest.mark.parametrize(
    ("name", "argv", "message"),
    [
        ("sd15", (), "one of the arguments --prompt and --image"),
        ("sd15", ("--image", "0.png"), "--prompt: is needed"),
        ("sd15", (*PROMPT, "--image", "0.png", 0.4), "at least 1; got 0.4 x 2"),
        ("sd15", (*PROMPT, "--image", "0.png", 1.5), "STRENGTH must be a number from 0 to 1; got '1.5'"),
        ("sd15", (*PROMPT, "--image", "0.png", "--image", "1.png"), "--image: must be given once"),
        ("sd15", (*PROMPT, "--image", "small.png"), "--size: is needed unless"),
        ("sd15", (*PROMPT, "--frames", 5), "--frames: must be left out"),
        ("sd15", (*PROMPT, "--fps", 5), "--fps: must be left out"),
        ("sd15", (*PROMPT, "-o", "out.mp4"), "ends in .png or .jpg or .jpeg or .webp; got 'out.mp4'"),
        ("sd15", (*PROMPT, "--controlnet", "vae", "0.png"), "a ControlNet or a T2I-Adapter; got 'vae'"),
        ("sd15", (*PROMPT, "--controlnet", "net", "0.png", 1, 2), "must be MODEL PICTURE [STRENGTH]"),
        ("flux", (*PROMPT, "--controlnet", "net", "0.png"), "must be made for Flux; got a ControlNetModel"),
        ("flux", (*PROMPT, "--negative-prompt", "blur"), "would ignore it"),
        ("flux", ("--prompts", "prompts.csv"), "line 3: must have no negative prompt"),
        ("pixart", (*PROMPT, "--image", "0.png"), "no pipeline for PixArtSigma with --image"),
        ("pixart", (*PROMPT, "--lora", "owner/name"), "--lora: must be left out"),
        ("wan", (*PROMPT, "--image", "0.png"), "starts from a prompt alone"),
        ("wan", (*PROMPT, "--controlnet", "net", "0.png"), "needs an image model"),
        ("wan", (*PROMPT, "-o", "out.png"), "ends in .mp4 or .gif or .webp; got 'out.png'"),
        *(
            (name, (*PROMPT, "--scheduler", "ddim"), "needs a model with a beta")
            for name in ("flux", "wan", "svd")
        ),
        ("wan-i2v", PROMPT, "--image: is needed"),
        ("svd", (*PROMPT, "--image", "0.png"), "--prompt: must be left out"),
        ("svd", ("--image", "0.png", 0.5), "strength: must be left out"),
    ],
)
def test_what_the_model_cannot_do_is_refused_before_it_loads(generate, monkeypatch, name, argv, message):
    for folder, kind in (("net", "ControlNetModel"), ("vae", "AutoencoderKL")):
        os.mkdir(folder)
        Path(folder, "config.json").write_text(f'{{"_class_name": "{kind}"}}')
    Path("prompts.csv").write_text("prompt,negative\na fox,\na cat,blur")
    Image.new("RGB", (40, 40)).save("small.png")
    monkeypatch.delattr(pipelines, "load")
    status, _, err = generate(name, *argv)
    assert status == 2
    assert message in err.splitlines()[-1]


def test_a_controlnet_for_another_model_is_named(generate):
    build_controlnet(seeded.build_unet(cross_attention_dim=48)).save_pretrained("net")
    status, _, err = generate("sd15", *PROMPT, "--controlnet", "net", "0.png")
    assert status == 2
    assert "whose text is 32 wide; got 'net', made for 48" in err


def test_a_size_that_the_model_rounds_gets_a_warning(generate):
    status, _, err = generate("flux", *PROMPT, "--size", "72")
    assert status == 0
    assert "cannot make that --size" in err
    assert "out.png: 64x64" in err


def test_attention_takes_a_backend_and_the_checkpoints_gates(command, generate, monkeypatch):
    pipe, videos = families.build("wan"), []
    sparse_models.add_gates(pipe.transformer)
    pipe.save_pretrained("gated")
    monkeypatch.setattr(
        media, "save", lambda frames, *_, replace: videos.append(np.array(frames, dtype=float))
    )
    argv = (*PROMPT, "--size", "96x64", "--frames", 1, "--steps", 1, "--seed", 0, "-o", "out.gif")
    status, out, err = command(
        "generate", "--model", "gated", *argv, "--attention", "video_sparse", "--explain"
    )
    assert status == 0, err
    assert "video_sparse attention" in out
    call = {"num_frames": 1, "num_inference_steps": 1, "max_sequence_length": 512, **SMALL}
    rule = sparse_models.top_tiles((4, 4, 4), 0.9)
    with sparse_models.following([pipe.transformer], (1, 4, 6), lambda layer: rule):
        expected = (families.run("wan", pipe, **call)[0].numpy() + 1) * 127.5
    assert np.abs(videos[0] - expected).max() <= 1

    for name, message in (
        ("flush", "must name a backend, but there are only"),
        ("sliding_tile", "such as flash"),
    ):
        status, _, err = generate("sd15", *PROMPT, "--attention", name)
        assert status == 2
        assert "argument --attention: " in err
        assert message in err
