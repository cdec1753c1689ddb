"""Video models."""

import diffusers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

from families.parts import PROMPT, WIDTH, clip, clip_vision, llama, model, picture, t5

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def svd(seed):
    unet = model(
        diffusers.UNetSpatioTemporalConditionModel,
        seed,
        sample_size=8,
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        block_out_channels=(64, 64),
        layers_per_block=1,
        num_attention_heads=(2, 4),
        cross_attention_dim=WIDTH,
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=3 * 8,
        num_frames=3,
    )
    vae = model(
        diffusers.AutoencoderKLTemporalDecoder,
        seed,
        down_block_types=("DownEncoderBlock2D",) * 4,
        block_out_channels=(32, 32, 32, 64),
        layers_per_block=2,  # With one, the decoder's attention never runs.
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_type="continuous",
        use_karras_sigmas=True,
        sigma_min=0.002,
        sigma_max=700.0,
    )
    encoder, processor = clip_vision(seed)
    return diffusers.StableVideoDiffusionPipeline(vae, encoder, unet, scheduler, processor)


def _wan_transformer(seed, **config):
    sizes = {"num_layers": 2, "text_dim": WIDTH, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 64}
    return model(diffusers.WanTransformer3DModel, seed, **_HEADS, **sizes | config)


def _wan_parts(seed, **vae):
    vae = {"base_dim": 16, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1} | vae
    return {
        "vae": model(diffusers.AutoencoderKLWan, seed, **vae),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        **t5(seed, multilingual=True),
    }


def wan(seed, **config):
    return diffusers.WanPipeline(transformer=_wan_transformer(seed, **config), **_wan_parts(seed))


def wan_i2v(seed):
    transformer = _wan_transformer(seed, in_channels=36, image_dim=WIDTH, added_kv_proj_dim=WIDTH)
    encoder, processor = clip_vision(seed, projection=False)
    return diffusers.WanImageToVideoPipeline(
        transformer=transformer, image_encoder=encoder, image_processor=processor, **_wan_parts(seed)
    )


def wan22(seed):
    """One transformer takes the first step, and the other the rest."""
    return diffusers.WanPipeline(
        transformer=_wan_transformer(seed),
        transformer_2=_wan_transformer(seed + 1),
        boundary_ratio=0.9,
        **_wan_parts(seed),
    )


def wan22_5b(seed, kind=diffusers.WanPipeline):
    """Each token has a timestep. The VAE works on patches, and has shortcuts around its blocks."""
    vae = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    parts = _wan_parts(seed, **vae, scale_factor_spatial=16)
    return kind(transformer=_wan_transformer(seed), expand_timesteps=True, **parts)


def wan22_5b_i2v(seed):
    """The first frame is given, so its tokens' timesteps are zero."""
    return wan22_5b(seed, diffusers.WanImageToVideoPipeline)


def hunyuan_video(seed):
    transformer = model(
        diffusers.HunyuanVideoTransformer3DModel,
        seed,
        **_HEADS,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
    )
    vae = model(
        diffusers.AutoencoderKLHunyuanVideo,
        seed,
        block_out_channels=(16, 16, 32, 32),
        layers_per_block=1,
        norm_num_groups=8,
    )
    template = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0]
    return diffusers.HunyuanVideoPipeline(
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        **llama(seed, template, DEFAULT_PROMPT_TEMPLATE["crop_start"]),
        **clip(seed, "_2"),
    )


def cogvideox(seed):
    transformer = model(
        diffusers.CogVideoXTransformer3DModel,
        seed,
        **_HEADS,
        num_layers=2,
        text_embed_dim=WIDTH,
        time_embed_dim=32,
        sample_width=6,
        sample_height=4,
        sample_frames=9,
        max_text_seq_length=32,
        use_rotary_positional_embeddings=True,
    )
    vae = model(
        diffusers.AutoencoderKLCogVideoX, seed, block_out_channels=(32, 32, 32, 32), layers_per_block=1
    )
    vae.decoder.conv_out.conv.weight.data /= 2  # or a quarter of the pixels would be clamped
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    return diffusers.CogVideoXPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **t5(seed))


def ltx(seed):
    transformer = model(
        diffusers.LTXVideoTransformer3DModel,
        seed,
        **_HEADS,
        in_channels=16,
        out_channels=16,
        num_layers=2,
        cross_attention_dim=32,
        caption_channels=WIDTH,
    )
    widths, layers = (16, 16, 32, 32), (1,) * 5
    vae = model(
        diffusers.AutoencoderKLLTXVideo,
        seed,
        latent_channels=16,
        block_out_channels=widths,
        decoder_block_out_channels=widths,
        layers_per_block=layers,
        decoder_layers_per_block=layers,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.LTXPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **t5(seed))


_SIZE = {"height": 32, "width": 48}
_LARGER = {"height": 64, "width": 96}
_TEXT = PROMPT | _SIZE | {"num_frames": 9, "max_sequence_length": 32}
FAMILIES = {
    "svd": (svd, _SIZE | {"image": picture(0, 48, 32), "num_frames": 3, "decode_chunk_size": 2}),
    "wan": (wan, _TEXT),
    # Wan's attention takes all but the last 512 tokens of its context for the image's.
    "wan-i2v": (wan_i2v, _TEXT | {"image": picture(0, 48, 32), "max_sequence_length": 512}),
    "wan22": (wan22, _TEXT),
    "wan22-5b": (wan22_5b, _TEXT | _LARGER),
    "wan22-5b-i2v": (wan22_5b_i2v, _TEXT | _LARGER | {"image": picture(0, 96, 64)}),
    "hunyuan-video": (hunyuan_video, _TEXT),
    "cogvideox": (cogvideox, _TEXT),
    "ltx": (ltx, _TEXT | _LARGER),
}
