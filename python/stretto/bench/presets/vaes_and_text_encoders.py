"""VAE decoders and text encoders."""

from typing import Any

from stretto.bench.presets.preset import Part, Preset, Shape, forward
from stretto.loading.architectures import (
    ARCHITECTURES,
    LATENT_CHANNELS,
    PIXELS_PER_LATENT,
    PROMPT_TOKENS,
    qwen3_encoder,
)

_SD15 = ARCHITECTURES["sd15"]
_CLIP_WORDS = 49408
_T5_WORDS = 32128
_QWEN_WORDS = 151936


def _decode(vae: Any, z: Any) -> Any:
    return vae.decode(z, return_dict=False)[0]


def _image_vae(kind: str, config: dict[str, Any], side: int) -> Preset:
    part = Part(
        kind,
        lambda _: config,
        lambda s, make: {"z": make.noise(s.batch, LATENT_CHANNELS, *s.latent)},
        _decode,
    )
    return Preset({"vae": part}, Shape(side, side), size_multiple=PIXELS_PER_LATENT)


def _causal_vae(kind: str, shape: Shape) -> Preset:
    part = Part(kind, lambda _: {}, lambda s, make: {"z": make.noise(s.batch, 16, *s.causal_latent)}, _decode)
    return Preset({"vae": part}, shape, size_multiple=PIXELS_PER_LATENT, is_causal=True)


_SVD_VAE = Part(
    "diffusers.AutoencoderKLTemporalDecoder",
    lambda _: (
        {key: value for key, value in _SD15.vae.items() if key != "up_block_types"} | {"sample_size": 768}
    ),
    lambda s, make: {"z": make.noise(s.batch, s.frames, LATENT_CHANNELS, *s.latent)},
    lambda vae, z: vae.decode(z.flatten(0, 1), num_frames=z.shape[1], return_dict=False)[0],
)

_CLIP = Part(
    "transformers.CLIPTextModel",
    lambda depth: _SD15.text_encoder | {"num_hidden_layers": depth},
    lambda s, make: {"input_ids": make.tokens(s.batch, PROMPT_TOKENS, _CLIP_WORDS)},
)

# T5 1.1 XXL, with a mask as PixArt passes one.
_T5 = Part(
    "transformers.T5EncoderModel",
    lambda depth: {
        "num_layers": depth,
        "d_model": 4096,
        "d_ff": 10240,
        "num_heads": 64,
        "feed_forward_proj": "gated-gelu",
    },
    lambda s, make: {
        "input_ids": make.tokens(s.batch, 512, _T5_WORDS),
        "attention_mask": make.mask(s.batch, 512),
    },
)

# A prompt and a negative one, padded to 512 tokens as klein's pipeline does.
_QWEN3 = Part(
    "transformers.Qwen3Model",
    qwen3_encoder,
    lambda s, make: {
        "input_ids": make.tokens(s.batch, 512, _QWEN_WORDS),
        "attention_mask": make.mask(s.batch, 512),
    },
    lambda model, **inputs: forward(model, **inputs, use_cache=False),
)

# Sana's, f32c32.
_DC_AE = Part(
    "diffusers.AutoencoderDC",
    lambda _: {
        "encoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "decoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "downsample_block_type": "conv",
        "upsample_block_type": "interpolate",
    },
    lambda s, make: {"z": make.noise(s.batch, 32, s.height // 32, s.width // 32)},
    _decode,
)

PRESETS = {
    "qwen3": Preset({"text_encoder": _QWEN3}, Shape(batch=2, depth=4), 36, dtype="bfloat16"),
    "dc-ae": Preset({"vae": _DC_AE}, Shape(384, 384), size_multiple=32, dtype="bfloat16"),
    "sd-vae": _image_vae("diffusers.AutoencoderKL", _SD15.vae, 384),
    "tiny-vae": _image_vae("diffusers.AutoencoderTiny", {}, 1024),
    "svd-vae": Preset({"vae": _SVD_VAE}, Shape(192, 128, frames=4), size_multiple=PIXELS_PER_LATENT),
    "wan-vae": _causal_vae("diffusers.AutoencoderKLWan", Shape(160, 96, frames=9)),
    "hunyuan-vae": _causal_vae("diffusers.AutoencoderKLHunyuanVideo", Shape(128, 96, frames=5)),
    "clip": Preset({"text_encoder": _CLIP}, Shape(depth=12), 12),
    "t5": Preset({"text_encoder": _T5}, Shape(depth=3), 24),
}
