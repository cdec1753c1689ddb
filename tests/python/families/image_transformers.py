"""Diffusion transformers for images."""

import diffusers
import transformers

from families.decoders import gemma2, qwen3, qwen25_vl
from families.parts import PROMPT, SQUARE, WIDTH, clip, model, picture, t5
from stretto.loading import seeded

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def _wide_vae(seed):
    return seeded.build_vae(
        "tiny",
        seed,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
        scaling_factor=1.5,
        shift_factor=0.06,
    )


def pixart(seed):
    transformer = model(
        diffusers.PixArtTransformer2DModel,
        seed,
        **_HEADS,
        num_layers=2,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        sample_size=32,
        interpolation_scale=2,
        use_additional_conditions=False,
    )
    return diffusers.PixArtSigmaPipeline(
        transformer=transformer,
        vae=seeded.build_vae("tiny", seed),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        **t5(seed),
    )


def sd3(seed):
    """Its first block is SD 3.5's, with a second attention."""
    transformer = model(
        diffusers.SD3Transformer2DModel,
        seed,
        **_HEADS,
        num_layers=3,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        sample_size=8,
        pos_embed_max_size=24,
        joint_attention_dim=3 * WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * WIDTH,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=_wide_vae(seed),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **clip(seed, projection=True),
        **clip(seed + 1, "_2", projection=True),
        **t5(seed, "_3", width=3 * WIDTH),
    )


def flux(seed):
    transformer = model(
        diffusers.FluxTransformer2DModel,
        seed,
        **_HEADS,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        vae=_wide_vae(seed),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **clip(seed),
        **t5(seed, "_2"),
    )


def klein(seed):
    """FLUX.2 klein before distillation, so with guidance."""
    transformer = model(
        diffusers.Flux2Transformer2DModel,
        seed,
        **_HEADS,
        in_channels=32,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=3 * WIDTH,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    vae = model(
        diffusers.AutoencoderKLFlux2,
        seed,
        block_out_channels=(16, 16, 32, 32),
        layers_per_block=1,
        norm_num_groups=8,
        latent_channels=8,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **qwen3(seed))


def z_image(seed):
    transformer = model(
        diffusers.ZImageTransformer2DModel,
        seed,
        dim=48,
        n_heads=3,
        n_kv_heads=3,
        n_layers=1,
        n_refiner_layers=1,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
        axes_lens=[128, 32, 32],
    )
    return diffusers.ZImagePipeline(
        transformer=transformer,
        vae=_wide_vae(seed),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **qwen3(seed, transformers.Qwen3Model),
    )


def qwen_image(seed, **config):
    transformer = model(
        diffusers.QwenImageTransformer2DModel,
        seed,
        **_HEADS,
        num_layers=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
        **config,
    )
    vae = model(diffusers.AutoencoderKLQwenImage, seed, base_dim=16, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.QwenImagePipeline(
        transformer=transformer, vae=vae, scheduler=scheduler, **qwen25_vl(seed)
    )
    # The pipeline drops the template's opening by its number of tokens.
    opening = pipe.prompt_template_encode.partition("{}")[0]
    pipe.tokenizer.add_tokens([opening[: len(opening) - pipe.prompt_template_encode_start_idx + 1]])
    return pipe


def dc_ae(seed, **config):
    """Its attention is linear where there are more pixels than channels in a head, as in real sizes."""
    both = {
        "block_types": ("ResBlock", "ResBlock", "EfficientViTBlock", "EfficientViTBlock"),
        "block_out_channels": (16, 16, 32, 32),
        "layers_per_block": (1, 1, 1, 1),
        "qkv_multiscales": ((), (), (5,), (5,)),
    }
    sizes = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in both.items()}
    sizes |= {"downsample_block_type": "conv", "upsample_block_type": "interpolate"}
    return model(diffusers.AutoencoderDC, seed, latent_channels=8, attention_head_dim=16, **sizes | config)


def sana(seed):
    """Sana 1.5, which normalises queries and keys."""
    transformer = model(
        diffusers.SanaTransformer2DModel,
        seed,
        **_HEADS,
        in_channels=8,
        out_channels=8,
        num_layers=2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        qk_norm="rms_norm_across_heads",
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return diffusers.SanaPipeline(
        transformer=transformer, vae=dc_ae(seed), scheduler=scheduler, **gemma2(seed)
    )


# Not square, so that rows and columns cannot be confused.
_TEXT = PROMPT | SQUARE | {"width": 96, "max_sequence_length": 24}
_KLEIN = _TEXT | {"text_encoder_out_layers": (1, 2, 3)}
FAMILIES = {
    "pixart": (pixart, _TEXT | {"use_resolution_binning": False, "clean_caption": False}),
    "sd3": (sd3, _TEXT),
    "flux": (flux, _TEXT),
    "klein": (klein, _KLEIN),
    "klein-reference": (klein, _KLEIN | {"image": picture(0, 80, 64)}),
    "z-image": (z_image, _TEXT | {"max_sequence_length": 48}),
    "qwen-image": (qwen_image, _TEXT | {"negative_prompt": "blur", "max_sequence_length": 96}),
    "sana": (sana, _TEXT | {"use_resolution_binning": False, "complex_human_instruction": ["Draw: "]}),
}
