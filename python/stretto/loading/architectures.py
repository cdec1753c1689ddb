"""The configurations of the whole pipelines that can be built with seeded weights. Imports nothing heavy."""

from dataclasses import dataclass
from typing import Any

PROMPT_TOKENS = 77
LATENT_CHANNELS = 4
PIXELS_PER_LATENT = 8


@dataclass(frozen=True)
class Architecture:
    """Each component's departures from its class's default configuration."""

    unet: dict[str, Any]
    vae: dict[str, Any]
    text_encoder: dict[str, Any]
    prediction_type: str = "epsilon"


_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "sample_size": 512,
}
_CLIP = {"bos_token_id": 0, "eos_token_id": 2}


def _clip(width: int, heads: int, layers: int, **rest: Any) -> dict[str, Any]:
    return {
        **_CLIP,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        **rest,
    }


ARCHITECTURES = {
    "sd15": Architecture(
        unet={"sample_size": 64, "cross_attention_dim": 768},
        vae=_VAE,
        text_encoder=_clip(768, 12, 12),
    ),
    "sd21": Architecture(
        unet={
            "sample_size": 96,
            "cross_attention_dim": 1024,
            "attention_head_dim": [5, 10, 20, 20],
            "use_linear_projection": True,
            "upcast_attention": True,
        },
        vae=_VAE | {"sample_size": 768},
        text_encoder=_clip(1024, 16, 23, hidden_act="gelu"),
        prediction_type="v_prediction",
    ),
    # SD 1.5's kinds of block, at two levels and a tenth of the width.
    "tiny": Architecture(
        unet={
            "sample_size": 8,
            "cross_attention_dim": 32,
            "block_out_channels": [32, 64],
            "layers_per_block": 1,
            "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
            "attention_head_dim": 2,
            "norm_num_groups": 8,
        },
        vae=_VAE
        | {
            "block_out_channels": [16, 16, 32, 32],
            "layers_per_block": 1,
            "norm_num_groups": 8,
            "sample_size": 64,
        },
        text_encoder=_clip(32, 2, 2, vocab_size=1000),
    ),
}


def klein_transformer(depth: int) -> dict[str, Any]:
    """FLUX.2 klein 4B, which has 5 double-stream blocks, and four single-stream ones for each."""
    return {
        "num_layers": depth,
        "num_single_layers": 4 * depth,
        "num_attention_heads": 24,
        "joint_attention_dim": 7680,
        "guidance_embeds": False,
    }


def qwen3_encoder(depth: int) -> dict[str, Any]:
    """Qwen3 4B, of 36 layers, which reads the prompts of klein and of Z-Image."""
    return {
        "num_hidden_layers": depth,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
    }


@dataclass(frozen=True)
class Klein:
    """A FLUX.2 klein pipeline. It reads the prompt from all three layers of its encoder."""

    transformer: dict[str, Any]
    vae: dict[str, Any]
    text_encoder: dict[str, Any]
    side: int  # of its pictures
    summary: str


KLEIN_ENCODER_LAYERS = (1, 2, 3)
KLEINS = {
    "klein": Klein(
        transformer=klein_transformer(1),
        vae={},
        text_encoder=qwen3_encoder(3),
        side=512,
        summary="FLUX.2 klein 4B at real widths, with 5 of its 25 blocks and 3 of its encoder's 36 layers",
    ),
    "klein-tiny": Klein(
        transformer=klein_transformer(1)
        | {"num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 96, "in_channels": 32},
        vae={
            "block_out_channels": [16, 16, 32, 32],
            "layers_per_block": 1,
            "norm_num_groups": 8,
            "latent_channels": 8,
        },
        text_encoder=qwen3_encoder(3)
        | {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "vocab_size": 257,
        },
        side=64,
        summary="FLUX.2 klein's kinds of block, at tiny widths",
    ),
}


def architecture(model: str) -> Architecture:
    if model not in ARCHITECTURES:
        raise ValueError(f"model must be one of {', '.join(ARCHITECTURES)}; got {model!r}")
    return ARCHITECTURES[model]
