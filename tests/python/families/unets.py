"""Stable Diffusion and its relatives."""

import diffusers
import torch

from families.parts import PROMPT, SQUARE, WIDTH, clip, clip_vision, model, picture
from stretto.loading import seeded

_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
_XL = {
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2],
    "attention_head_dim": [2, 4],
    "use_linear_projection": True,
    "cross_attention_dim": 2 * WIDTH,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": WIDTH + 6 * 8,
}


def _parts(seed, **unet):
    return {
        "vae": seeded.build_vae("tiny", seed),
        "unet": seeded.build_unet("tiny", seed, **unet),
        "scheduler": diffusers.DDIMScheduler(**_BETAS, clip_sample=False, set_alpha_to_one=False),
        **clip(seed),
    }


def sd15(seed):
    return diffusers.StableDiffusionPipeline(**_parts(seed), **_NO_CHECKER)


def sd21(seed):
    parts = _parts(seed, attention_head_dim=[2, 4], use_linear_projection=True, upcast_attention=True)
    parts["scheduler"].register_to_config(prediction_type="v_prediction")
    return diffusers.StableDiffusionPipeline(**parts, **_NO_CHECKER)


def sdxl(seed, spacing="leading", scheduler=diffusers.EulerDiscreteScheduler):
    parts = _parts(seed, **_XL) | clip(seed + 1, "_2", projection=True)
    parts["scheduler"] = scheduler(**_BETAS, timestep_spacing=spacing)
    return diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False)


def turbo(seed):
    return sdxl(seed, "trailing", diffusers.EulerAncestralDiscreteScheduler)


def lcm(seed):
    parts = _parts(seed, time_cond_proj_dim=WIDTH) | {"scheduler": diffusers.LCMScheduler(**_BETAS)}
    return diffusers.LatentConsistencyModelPipeline(**parts, **_NO_CHECKER)


def build_controlnet(unet, seed=0):
    """A ControlNet that fits `unet`, with its zeroed convolutions woken."""
    return seeded.build(
        lambda: diffusers.ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=(16, 16, 32, 32), load_weights_from_unet=False
        ),
        seed + 100,
    )


def controlnet(seed):
    parts = _parts(seed)
    control = build_controlnet(parts["unet"], seed)
    return diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=control, **_NO_CHECKER)


def controlnets(seed):
    parts = _parts(seed)
    control = [build_controlnet(parts["unet"], seed + i) for i in range(2)]
    return diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=control, **_NO_CHECKER)


def t2i_adapter(seed):
    adapter = model(diffusers.T2IAdapter, seed, channels=[32, 64], num_res_blocks=1)
    return diffusers.StableDiffusionAdapterPipeline(**_parts(seed), adapter=adapter, **_NO_CHECKER)


def ip_adapter_weights(unet, seed=0):
    """What `load_ip_adapter` takes in place of a file."""
    return seeded.ip_adapter_weights(unet, WIDTH, seed)


def ip_adapter(seed):
    """`save_pretrained` does not keep an IP-Adapter: unload it first, and load it again afterwards."""
    encoder, processor = clip_vision(seed)
    rest = _NO_CHECKER | {"image_encoder": encoder, "feature_extractor": processor}
    pipe = diffusers.StableDiffusionPipeline(**_parts(seed), **rest)
    pipe.load_ip_adapter(ip_adapter_weights(pipe.unet, seed), "", "", image_encoder_folder=None)
    pipe.set_ip_adapter_scale(0.7)
    pipe.unet.eval()
    return pipe


def tiny_vae(seed):
    """Image to image, so that the encoder runs too."""
    widths, blocks = (16,) * 4, (1,) * 4
    vae = model(
        diffusers.AutoencoderTiny,
        seed,
        encoder_block_out_channels=widths,
        decoder_block_out_channels=widths,
        num_encoder_blocks=blocks,
        num_decoder_blocks=blocks,
    )
    with torch.no_grad():
        vae.decoder.layers[-1].weight *= 1.3
        vae.decoder.layers[-1].bias += 0.5  # Its pixels run from 0 to 1.
    return diffusers.StableDiffusionImg2ImgPipeline(**_parts(seed) | {"vae": vae}, **_NO_CHECKER)


_TEXT = PROMPT | SQUARE
FAMILIES = {
    "sd15": (sd15, _TEXT),
    "sd21": (sd21, _TEXT),
    "sdxl": (sdxl, _TEXT),
    "lcm": (lcm, _TEXT),
    "turbo": (turbo, _TEXT | {"guidance_scale": 0.0}),
    "controlnet": (controlnet, _TEXT | {"image": picture(), "controlnet_conditioning_scale": 0.8}),
    "controlnets": (
        controlnets,
        _TEXT | {"image": [picture(0), picture(1)], "controlnet_conditioning_scale": [0.8, 0.5]},
    ),
    "t2i-adapter": (t2i_adapter, _TEXT | {"image": picture(), "adapter_conditioning_scale": 0.8}),
    "ip-adapter": (ip_adapter, _TEXT | {"ip_adapter_image": picture()}),
    "tiny-vae": (tiny_vae, PROMPT | {"image": picture(), "strength": 0.5, "num_inference_steps": 4}),
}
