"""A checkpoint in the original Stable Diffusion layout, made here by renaming the tiny model's weights."""

import re
import shutil
from pathlib import Path

from safetensors.torch import save_file

from stretto.loading import seeded

# The tiny UNet has two levels with one layer each on the way down, and two on the way up.
UNET_NAMES = [
    (r"^time_embedding.linear_1", "time_embed.0"),
    (r"^time_embedding.linear_2", "time_embed.2"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"(resnets.\d).norm1", r"\1.in_layers.0"),
    (r"(resnets.\d).conv1", r"\1.in_layers.2"),
    (r"(resnets.\d).norm2", r"\1.out_layers.0"),
    (r"(resnets.\d).conv2", r"\1.out_layers.3"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
    (r"down_blocks.(\d).resnets.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0"),
    (r"down_blocks.0.attentions.0", "input_blocks.1.1"),
    (r"down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"mid_block.attentions.0", "middle_block.1"),
    (r"up_blocks.(\d).resnets.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0"),
    (r"up_blocks.1.attentions.(\d)", lambda m: f"output_blocks.{2 + int(m[1])}.1"),
    (r"up_blocks.0.upsamplers.0", "output_blocks.1.1"),
]
VAE_NAMES = [
    (r"conv_norm_out", "norm_out"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block.attentions.0", "mid.attn_1"),
    (r"group_norm", "norm"),
    (r"to_out.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
    (r"down_blocks", "down"),
    (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    (r"samplers.0", "sample"),
    (r"resnets", "block"),
]


def renamed(module, prefix, rules):
    weights = {}
    for name, tensor in module.state_dict().items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        is_pointwise_convolution = "mid.attn_1" in name and tensor.ndim == 2
        weights[prefix + name] = tensor[..., None, None] if is_pointwise_convolution else tensor
    return weights


def test_a_single_file_gives_the_image_of_its_own_weights(command, tiny_folder):
    pipe = seeded.build_pipeline("tiny", seed=5)
    pipe.save_pretrained("same")
    # This folder lends its configuration. Its weights come from another seed.
    shutil.copytree(tiny_folder, "other")
    save_file(
        renamed(pipe.unet, "model.diffusion_model.", UNET_NAMES)
        | renamed(pipe.vae, "first_stage_model.", VAE_NAMES)
        | renamed(pipe.text_encoder, "cond_stage_model.transformer.", []),
        "other/model.safetensors",
    )

    def image(model):
        argv = ("--prompt", "a fox", "--steps", 2, "--seed", 0, "-o", "out.png")
        status, _, err = command("generate", "--model", model, *argv)
        assert status == 0, err
        return Path("out.png").read_bytes()

    assert image("other/model.safetensors") == image("same") != image("other")
