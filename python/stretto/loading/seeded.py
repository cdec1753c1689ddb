"""Seeded weights for any module, and real pipelines built with them, offline.

Speed does not depend on what the weights have learnt, so these models serve the benchmark, the demo and the
tests. Their pictures are noise.
"""

import json
import math
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stretto.loading.architectures import KLEINS, PROMPT_TOKENS, architecture

# Unit-variance queries and keys give logits of deviation 1, under which attention is nearly an average. This
# gain on both makes the deviation 1.7; a much larger one makes the network amplify rounding errors.
_QUERY_KEY_GAIN = 1.3
_QUERY_KEY_LAYERS = frozenset({"to_q", "to_k", "q_proj", "k_proj", "add_q_proj", "add_k_proj", "to_k_ip"})
# Where queries and keys are normalised, the norms' weights decide instead.
_QUERY_KEY_NORMS = frozenset({"norm_q", "norm_k", "norm_added_q", "norm_added_k"})
_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.modules.batchnorm._NormBase)


def seed_weights(module: nn.Module, seed: int = 0) -> nn.Module:
    """Overwrites every floating-point parameter in place, and returns the module.

    Each value depends on the seed and the parameter's name alone. Layers keep their input's variance, and
    nothing is left at zero or one, so that an operation which ignores a weight gives a different result.
    """
    generator = torch.Generator()
    for layer_name, layer in module.named_modules():
        parent = module.get_submodule(layer_name.rpartition(".")[0])
        for name, parameter in layer.named_parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            generator.manual_seed(zlib.crc32(f"{seed}/{layer_name}.{name}".encode()))
            mean, deviation = _distribution(parent, layer_name.rpartition(".")[2], layer, name, parameter)
            bound = deviation * math.sqrt(3)
            direct = parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous()
            values = parameter.data if direct else torch.empty(parameter.shape, dtype=torch.float32)
            values.uniform_(mean - bound, mean + bound, generator=generator)
            if not direct:
                parameter.data.copy_(values)
    return module


def _distribution(
    parent: nn.Module, layer_name: str, layer: nn.Module, name: str, parameter: torch.Tensor
) -> tuple[float, float]:
    is_norm = isinstance(layer, _NORMS) or "norm" in type(layer).__name__.lower()
    if is_norm and name in ("weight", "gamma"):
        return (_QUERY_KEY_GAIN if layer_name in _QUERY_KEY_NORMS else 1.0), 0.1
    if parameter.ndim < 2:
        return 0.0, 0.1
    if isinstance(layer, nn.Embedding):
        return 0.0, 1.0
    gain = _QUERY_KEY_GAIN if layer_name in _QUERY_KEY_LAYERS else 1.0
    if layer_name in ("q", "k") and hasattr(parent, "key_value_proj_dim"):
        # T5 does not divide its logits by the root of the head size.
        gain = _QUERY_KEY_GAIN / float(parent.key_value_proj_dim) ** 0.25  # type: ignore[arg-type]
    return 0.0, gain / math.sqrt(max(1, math.prod(parameter.shape[1:])))


def tie_weights(module: Any) -> None:
    """Makes transformers' shared weights shared again, after parameters were replaced one by one."""
    if hasattr(module, "tie_weights"):
        module.tie_weights()


def materialise(module: nn.Module, seed: int = 0) -> Any:
    """Gives seeded weights to a module whose parameters are on the meta device, and puts it in eval mode."""
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype)))
    tie_weights(module)
    return seed_weights(module, seed).eval()


def _kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """The layers that `from_pretrained` keeps in float32. transformers spares most only from float16."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    if not hasattr(model, "_keep_in_fp32_modules_strict"):
        return kept
    return set(model._keep_in_fp32_modules_strict or ()) | (kept if dtype == torch.float16 else set())


def without_weights(construct: Callable[[], nn.Module], dtype: torch.dtype = torch.float32) -> Any:
    """The model that `construct` makes, with each tensor in the type that `from_pretrained` would give it.

    Parameters are on the meta device, which skips their default initialisation; buffers are real.
    """
    from accelerate import init_empty_weights

    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False):
            model = construct()
    finally:
        torch.set_default_dtype(default)
    if dtype != torch.float32:
        kept = _kept_in_float32(model, dtype)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    return model


def build(construct: Callable[[], nn.Module], seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
    """The module that `construct` makes, with seeded weights, in eval mode."""
    return materialise(without_weights(construct, dtype), seed)


def build_unet(model: str = "tiny", seed: int = 0, dtype: torch.dtype = torch.float32, **config: Any) -> Any:
    """The model's `UNet2DConditionModel`. Keywords override its configuration: `in_channels=9` inpaints."""
    from diffusers import UNet2DConditionModel

    config = architecture(model).unet | config
    return build(lambda: UNet2DConditionModel.from_config(config), seed, dtype)


def build_vae(model: str = "tiny", seed: int = 0, dtype: torch.dtype = torch.float32, **config: Any) -> Any:
    """The model's `AutoencoderKL`. Keywords override its configuration."""
    from diffusers import AutoencoderKL

    config = architecture(model).vae | config
    return build(lambda: AutoencoderKL.from_config(config), seed, dtype)


def build_text_encoder(
    model: str = "tiny", seed: int = 0, dtype: torch.dtype = torch.float32, **config: Any
) -> Any:
    """The model's `CLIPTextModel`. Keywords override its configuration."""
    from transformers import CLIPTextConfig, CLIPTextModel

    config = architecture(model).text_encoder | config
    return build(lambda: CLIPTextModel(CLIPTextConfig(**config)), seed, dtype)


def build_tokenizer() -> Any:
    """A `CLIPTokenizer` with a token for each byte and no merges: a prompt keeps its first 75 letters."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    # CLIP pools at the highest token id, so the end-of-text token comes last.
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    # Files are the one form of vocabulary that every release of transformers takes.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return CLIPTokenizer.from_pretrained(folder, model_max_length=PROMPT_TOKENS)


def build_pipeline(model: str = "tiny", seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
    """A `StableDiffusionPipeline` of the architecture "tiny", "sd15" or "sd21"."""
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
        prediction_type=architecture(model).prediction_type,
    )
    return StableDiffusionPipeline(
        vae=build_vae(model, seed, dtype),
        text_encoder=build_text_encoder(model, seed, dtype),
        tokenizer=build_tokenizer(),
        unet=build_unet(model, seed, dtype),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _chat_tokenizer() -> Any:
    """A token for each byte, and one for padding."""
    from tokenizers import Tokenizer, models
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import PreTrainedTokenizerFast

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    letters.pre_tokenizer = ByteLevel(add_prefix_space=False)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=tokens[0], chat_template=template)


def build_klein(model: str = "klein-tiny", seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
    """A `Flux2KleinPipeline` of `KLEINS`. Call it with `text_encoder_out_layers=KLEIN_ENCODER_LAYERS`."""
    import diffusers
    from transformers import Qwen3Config, Qwen3ForCausalLM

    klein = KLEINS[model]
    encoder = Qwen3Config(**klein.text_encoder, tie_word_embeddings=True)
    return diffusers.Flux2KleinPipeline(
        transformer=build(lambda: diffusers.Flux2Transformer2DModel(**klein.transformer), seed, dtype),
        vae=build(lambda: diffusers.AutoencoderKLFlux2(**klein.vae), seed, dtype),
        text_encoder=build(lambda: Qwen3ForCausalLM(encoder), seed, dtype),
        tokenizer=_chat_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        is_distilled=True,
    )


def ip_adapter_weights(unet: Any, image_width: int, seed: int = 0) -> dict[str, dict[str, torch.Tensor]]:
    """An IP-Adapter for `unet` in the published files' layout, for image embeddings of `image_width`."""
    context = unet.config.cross_attention_dim
    projection = nn.ModuleDict({"proj": nn.Linear(image_width, 4 * context), "norm": nn.LayerNorm(context)})
    layers = nn.ModuleDict()
    for index, name in enumerate(unet.attn_processors):
        if name.endswith("attn2.processor"):
            width = unet.get_submodule(name.removesuffix(".processor")).to_k.out_features
            pair = {each: nn.Linear(context, width, bias=False) for each in ("to_k_ip", "to_v_ip")}
            layers[str(index)] = nn.ModuleDict(pair)
    return {
        "image_proj": seed_weights(projection, seed).state_dict(),
        "ip_adapter": seed_weights(layers, seed).state_dict(),
    }
