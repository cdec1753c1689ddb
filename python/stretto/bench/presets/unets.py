"""UNets, and what steers them."""

import math
from typing import Any

from stretto.bench.presets.preset import Part, Preset, Shape, forward
from stretto.loading.architectures import ARCHITECTURES, LATENT_CHANNELS, PROMPT_TOKENS

_UNET = "diffusers.UNet2DConditionModel"
_SD15 = ARCHITECTURES["sd15"].unet
_SD15_WIDTHS = (320, 640, 1280, 1280)
_IMAGE_EMBEDDING = 1024
# A UNet halves its latent three times, and an export fixes how it rounds on the way back up.
_MULTIPLE = 64


def _step(shape: Shape, make: Any, context: int = 768) -> dict[str, Any]:
    return {
        "sample": make.noise(shape.batch, LATENT_CHANNELS, *shape.latent),
        "timestep": make.array([500]),
        "encoder_hidden_states": make.noise(shape.batch, PROMPT_TOKENS, context),
    }


def _stable_diffusion(name: str, side: int) -> Preset:
    model = ARCHITECTURES[name]
    unet = Part(
        _UNET, lambda _: model.unet, lambda s, make: _step(s, make, model.unet["cross_attention_dim"])
    )
    vae = Part(
        "diffusers.AutoencoderKL",
        lambda _: model.vae,
        lambda s, make: {"z": make.noise(1, LATENT_CHANNELS, *s.latent)},
        lambda vae, z: vae.decode(z, return_dict=False)[0],
    )
    # Classifier-free guidance runs the prompt and the negative prompt together.
    shape = Shape(side, side, batch=2)
    return Preset({"unet": unet, "vae": vae}, shape, size_multiple=_MULTIPLE, trace_is_resizable=True)


_SDXL = Part(
    _UNET,
    lambda depth: {
        "sample_size": 128,
        "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
        "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
        "block_out_channels": [320, 640, 1280],
        "cross_attention_dim": 2048,
        "attention_head_dim": [5, 10, 20],
        "transformer_layers_per_block": [1, math.ceil(depth / 5), depth],
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    lambda s, make: (
        _step(s, make, 2048)
        | {
            "text_embeds": make.noise(s.batch, 1280),
            "time_ids": make.array([[s.height, s.width, 0.0, 0.0, s.height, s.width]] * s.batch),
        }
    ),
    lambda unet, text_embeds, time_ids, **rest: forward(
        unet, **rest, added_cond_kwargs={"text_embeds": text_embeds, "time_ids": time_ids}
    ),
)

_LCM = Part(
    _UNET,
    lambda _: _SD15 | {"time_cond_proj_dim": 256},
    lambda s, make: _step(s, make) | {"timestep_cond": make.noise(s.batch, 256)},
)


def _joined(tensors: Any) -> Any:
    import torch

    return torch.cat([tensor.flatten() for tensor in tensors])


def _call_controlnet(controlnet: Any, **inputs: Any) -> Any:
    down, middle = controlnet(**inputs, return_dict=False)
    return _joined([*down, middle])


_CONTROLNET = Part(
    "diffusers.ControlNetModel",
    lambda _: {"cross_attention_dim": 768},
    lambda s, make: _step(s, make) | {"controlnet_cond": make.noise(s.batch, 3, s.height, s.width)},
    _call_controlnet,
)

_ADAPTER = Part(
    "diffusers.T2IAdapter",
    lambda _: {},
    lambda s, make: {"x": make.noise(1, 3, s.height, s.width)},
    lambda adapter, x: _joined(adapter(x)),
)


def _adapted_step(shape: Shape, make: Any) -> dict[str, Any]:
    return _step(shape, make) | {
        f"residual{level}": make.noise(shape.batch, width, *(side >> level for side in shape.latent))
        for level, width in enumerate(_SD15_WIDTHS)
    }


def _call_adapted(unet: Any, **inputs: Any) -> Any:
    residuals = [inputs.pop(f"residual{level}") for level in range(len(_SD15_WIDTHS))]
    return forward(unet, **inputs, down_intrablock_additional_residuals=residuals)


def _add_ip_adapter(unet: Any) -> None:
    from stretto.loading.seeded import ip_adapter_weights

    unet._load_ip_adapter_weights(ip_adapter_weights(unet, _IMAGE_EMBEDDING), low_cpu_mem_usage=False)


_IP_ADAPTER = Part(
    _UNET,
    lambda _: _SD15,
    lambda s, make: _step(s, make) | {"image_embeds": make.noise(s.batch, 1, _IMAGE_EMBEDDING)},
    lambda unet, image_embeds, **rest: forward(
        unet, **rest, added_cond_kwargs={"image_embeds": [image_embeds]}
    ),
    _add_ip_adapter,
)

_SVD = Part(
    "diffusers.UNetSpatioTemporalConditionModel",
    lambda depth: {"sample_size": 96, "layers_per_block": depth},
    lambda s, make: {
        "sample": make.noise(s.batch, s.frames, 2 * LATENT_CHANNELS, *s.latent),
        "timestep": make.array([0.5]),
        "encoder_hidden_states": make.noise(s.batch, 1, _IMAGE_EMBEDDING),
        "added_time_ids": make.array([[6.0, 127.0, 0.02]] * s.batch),
    },
)


def _preset(shape: Shape, full_depth: int | None = None, **parts: Part) -> Preset:
    return Preset(parts, shape, full_depth, _MULTIPLE)


PRESETS = {
    "sd15": _stable_diffusion("sd15", 512),
    "sd21": _stable_diffusion("sd21", 512),
    "tiny": _stable_diffusion("tiny", 64),
    "sdxl": _preset(Shape(768, 768, depth=2), 10, unet=_SDXL),
    "lcm": _preset(Shape(512, 512), unet=_LCM),
    "controlnet": _preset(Shape(512, 512, batch=2), controlnet=_CONTROLNET),
    "t2i-adapter": _preset(
        Shape(512, 512), unet=Part(_UNET, lambda _: _SD15, _adapted_step, _call_adapted), adapter=_ADAPTER
    ),
    "ip-adapter": _preset(Shape(512, 512), unet=_IP_ADAPTER),
    "svd": _preset(Shape(384, 256, frames=6, depth=1), 2, unet=_SVD),
}
