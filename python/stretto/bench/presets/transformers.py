"""Diffusion transformers. Their depth counts blocks."""

from dataclasses import replace
from typing import Any

from stretto.bench.presets.preset import Part, Preset, Shape, forward
from stretto.loading.architectures import klein_transformer

_TEXT_WIDTH = 4096  # T5-XXL's, UMT5-XXL's and Llama 3 8B's
_CLIP_WIDTH = 768

_PIXART = Part(
    "diffusers.PixArtTransformer2DModel",
    lambda depth: {
        "num_layers": depth,
        "caption_channels": _TEXT_WIDTH,
        "interpolation_scale": 2,
        "use_additional_conditions": False,
    },
    lambda s, make: {
        "hidden_states": make.noise(s.batch, 4, *s.latent),
        "encoder_hidden_states": make.noise(s.batch, 300, _TEXT_WIDTH),
        "encoder_attention_mask": make.mask(s.batch, 300),
        "timestep": make.array([500] * s.batch),
    },
    lambda model, **inputs: forward(
        model, **inputs, added_cond_kwargs={"resolution": None, "aspect_ratio": None}
    ),
)

_SD3 = Part(
    "diffusers.SD3Transformer2DModel",
    lambda depth: {
        "num_layers": depth,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 192,
    },
    lambda s, make: {
        "hidden_states": make.noise(s.batch, 16, *s.latent),
        "encoder_hidden_states": make.noise(s.batch, 333, _TEXT_WIDTH),
        "pooled_projections": make.noise(s.batch, 2048),
        "timestep": make.array([500.0] * s.batch),
    },
)

# Medium. Its first 13 blocks attend twice.
_SD35 = replace(
    _SD3,
    config=lambda depth: (
        _SD3.config(depth)
        | {
            "pos_embed_max_size": 384,
            "qk_norm": "rms_norm",
            "dual_attention_layers": tuple(range(round(depth * 13 / 24))),
        }
    ),
)


def _flux_inputs(shape: Shape, make: Any) -> dict[str, Any]:
    rows, columns = (side // 2 for side in shape.latent)
    return {
        "hidden_states": make.noise(shape.batch, rows * columns, 64),
        "encoder_hidden_states": make.noise(shape.batch, 256, _TEXT_WIDTH),
        "pooled_projections": make.noise(shape.batch, _CLIP_WIDTH),
        "timestep": make.array([0.5] * shape.batch),
        "img_ids": make.array([[0.0, row, column] for row in range(rows) for column in range(columns)]),
        "txt_ids": make.array([[0.0] * 3] * 256),
    }


def _two_streams(depth: int) -> dict[str, Any]:
    return {"num_layers": depth, "num_single_layers": 2 * depth}


def _wan_inputs(shape: Shape, make: Any, channels: int = 16) -> dict[str, Any]:
    return {
        "hidden_states": make.noise(shape.batch, channels, *shape.causal_latent),
        "timestep": make.array([500] * shape.batch),
        "encoder_hidden_states": make.noise(shape.batch, 512, _TEXT_WIDTH),
    }


_FLUX = Part("diffusers.FluxTransformer2DModel", _two_streams, _flux_inputs)

_WAN = Part(
    "diffusers.WanTransformer3DModel",
    lambda depth: {"num_layers": depth, "num_attention_heads": 12, "ffn_dim": 8960},
    _wan_inputs,
)

# The 14B model. Each of Wan 2.2's two transformers has these widths too.
_WAN_I2V = Part(
    "diffusers.WanTransformer3DModel",
    lambda depth: {"num_layers": depth, "in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    lambda s, make: (
        _wan_inputs(s, make, 36) | {"encoder_hidden_states_image": make.noise(s.batch, 257, 1280)}
    ),
)

_HUNYUAN_VIDEO = Part(
    "diffusers.HunyuanVideoTransformer3DModel",
    lambda depth: _two_streams(depth) | {"num_refiner_layers": min(depth, 2)},
    lambda s, make: {
        "hidden_states": make.noise(s.batch, 16, *s.causal_latent),
        "timestep": make.array([500.0] * s.batch),
        "encoder_hidden_states": make.noise(s.batch, 256, _TEXT_WIDTH),
        "encoder_attention_mask": make.mask(s.batch, 256),
        "pooled_projections": make.noise(s.batch, _CLIP_WIDTH),
        "guidance": make.array([4000.0] * s.batch),
    },
)

_COGVIDEOX = Part(
    "diffusers.CogVideoXTransformer3DModel",
    lambda depth: {"num_layers": depth},
    lambda s, make: {
        "hidden_states": make.noise(s.batch, s.causal_latent[0], 16, *s.latent),
        "encoder_hidden_states": make.noise(s.batch, 226, _TEXT_WIDTH),
        "timestep": make.array([500] * s.batch),
    },
)


def _ltx_inputs(shape: Shape, make: Any) -> dict[str, Any]:
    """A token stands for 8 frames of 32x32 pixels. Their grid is kept, since the model is told its sizes."""
    assert shape.frames and shape.height and shape.width
    return {
        "hidden_states": make.noise(
            shape.batch, (shape.frames - 1) // 8 + 1, shape.height // 32, shape.width // 32, 128
        ),
        "encoder_hidden_states": make.noise(shape.batch, 128, _TEXT_WIDTH),
        "encoder_attention_mask": make.mask(shape.batch, 128),
        "timestep": make.array([500.0] * shape.batch),
    }


def _call_ltx(model: Any, hidden_states: Any, **inputs: Any) -> Any:
    grid = dict(zip(("num_frames", "height", "width"), hidden_states.shape[1:4], strict=True))
    return forward(model, hidden_states=hidden_states.flatten(1, 3), **grid, **inputs)


_LTX = Part(
    "diffusers.LTXVideoTransformer3DModel", lambda depth: {"num_layers": depth}, _ltx_inputs, _call_ltx
)


def _klein_inputs(shape: Shape, make: Any) -> dict[str, Any]:
    rows, columns = (side // 2 for side in shape.latent)
    return {
        "hidden_states": make.noise(shape.batch, rows * columns, 128),
        "encoder_hidden_states": make.noise(shape.batch, 512, 7680),
        "timestep": make.array([0.5] * shape.batch),
        "img_ids": make.array([[0, row, column, 0] for row in range(rows) for column in range(columns)]),
        "txt_ids": make.array([[0, 0, 0, token] for token in range(512)]),
    }


_KLEIN = Part("diffusers.Flux2Transformer2DModel", klein_transformer, _klein_inputs)

# Its two refiners have up to two blocks each.
_Z_IMAGE = Part(
    "diffusers.ZImageTransformer2DModel",
    lambda depth: {"n_layers": depth, "n_refiner_layers": 1 if depth < 15 else 2},
    lambda s, make: {
        "x": make.noise(s.batch, 16, 1, *s.latent),
        "t": make.array([0.5] * s.batch),
        "cap_feats": make.noise(s.batch, 100, 2560),
    },
    lambda model, x, t, cap_feats: _stacked(forward(model, x=list(x), t=t, cap_feats=list(cap_feats))),
)


def _stacked(samples: list[Any]) -> Any:
    import torch

    return torch.stack(samples)


def _qwen_image_inputs(shape: Shape, make: Any) -> dict[str, Any]:
    """The tokens keep their grid, since the model is told its sizes."""
    return {
        "hidden_states": make.noise(shape.batch, *(side // 2 for side in shape.latent), 64),
        "encoder_hidden_states": make.noise(shape.batch, 128, 3584),
        "encoder_hidden_states_mask": make.mask(shape.batch, 128),
        "timestep": make.array([0.5] * shape.batch),
    }


def _call_qwen_image(model: Any, hidden_states: Any, **inputs: Any) -> Any:
    batch, rows, columns = map(int, hidden_states.shape[:3])
    grids = [[(1, rows, columns)]] * batch
    return forward(model, hidden_states=hidden_states.flatten(1, 2), img_shapes=grids, **inputs)


_QWEN_IMAGE = Part(
    "diffusers.QwenImageTransformer2DModel",
    lambda depth: {"num_layers": depth},
    _qwen_image_inputs,
    _call_qwen_image,
)

# 1.6B. A token stands for 32x32 pixels.
_SANA = Part(
    "diffusers.SanaTransformer2DModel",
    lambda depth: {"num_layers": depth},
    lambda s, make: {
        "hidden_states": make.noise(s.batch, 32, s.height // 32, s.width // 32),
        "encoder_hidden_states": make.noise(s.batch, 300, 2304),
        "encoder_attention_mask": make.mask(s.batch, 300),
        "timestep": make.array([500.0] * s.batch),
    },
)


def _wan_5b_inputs(shape: Shape, make: Any) -> dict[str, Any]:
    """Its VAE halves the sides once more, and its pipeline gives each token a timestep."""
    frames, rows, columns = shape.causal_latent
    return {
        "hidden_states": make.noise(shape.batch, 48, frames, rows // 2, columns // 2),
        "timestep": make.array([[500] * (frames * (rows // 4) * (columns // 4))] * shape.batch),
        "encoder_hidden_states": make.noise(shape.batch, 512, _TEXT_WIDTH),
    }


_WAN_5B = Part(
    "diffusers.WanTransformer3DModel",
    lambda depth: {
        "num_layers": depth,
        "num_attention_heads": 24,
        "ffn_dim": 14336,
        "in_channels": 48,
        "out_channels": 48,
    },
    _wan_5b_inputs,
)


def _bfloat16(part: Part, shape: Shape, full_depth: int, **settings: Any) -> Preset:
    return Preset({"transformer": part}, shape, full_depth, dtype="bfloat16", **settings)


PRESETS = {
    "klein": _bfloat16(_KLEIN, Shape(512, 512, depth=1), 5),
    "z-image": _bfloat16(_Z_IMAGE, Shape(512, 512, depth=2), 30),
    "qwen-image": _bfloat16(_QWEN_IMAGE, Shape(768, 768, depth=2), 60),
    "sana": _bfloat16(_SANA, Shape(1024, 1024, batch=2, depth=3), 20, size_multiple=32),
    "wan-5b": _bfloat16(_WAN_5B, Shape(832, 480, frames=17, depth=2), 30, size_multiple=32, is_causal=True),
    "sd35": _bfloat16(_SD35, Shape(1024, 1024, depth=2), 24),
    "pixart": Preset({"transformer": _PIXART}, Shape(1024, 1024, batch=2, depth=2), 28),
    "sd3": Preset({"transformer": _SD3}, Shape(1024, 1024, depth=3), 24),
    "flux": Preset({"transformer": _FLUX}, Shape(512, 512, depth=1), 19),
    "wan": Preset({"transformer": _WAN}, Shape(832, 480, frames=17, depth=1), 30, is_causal=True),
    "wan-i2v": Preset({"transformer": _WAN_I2V}, Shape(512, 320, frames=5, depth=1), 40, is_causal=True),
    "hunyuan-video": Preset(
        {"transformer": _HUNYUAN_VIDEO}, Shape(512, 320, frames=5, depth=1), 20, is_causal=True
    ),
    "cogvideox": Preset({"transformer": _COGVIDEOX}, Shape(720, 480, frames=9, depth=2), 30, is_causal=True),
    "ltx": Preset(
        {"transformer": _LTX}, Shape(704, 480, frames=65, depth=2), 28, size_multiple=32, is_causal=True
    ),
}
