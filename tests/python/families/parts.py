"""The encoders, tokenizers and pictures that families share."""

import string

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, models

from stretto.loading import seeded
from stretto.loading.architectures import architecture

WIDTH = 32
PROMPT = {"prompt": "a red fox"}
SQUARE = {"height": 64, "width": 64}
_IMAGE_SIDE = 224  # Stable Video Diffusion resizes to this, whatever its encoder takes.
_WORDS = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]


def model(kind, seed, **config):
    return seeded.build(lambda: kind(**config), seed)


def picture(seed=0, width=64, height=64):
    """Smooth blotches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def clip(seed, suffix="", projection=False):
    config = architecture("tiny").text_encoder | {"hidden_act": "gelu" if suffix == "_2" else "quick_gelu"}
    kind = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return {
        f"text_encoder{suffix}": model(kind, seed, config=transformers.CLIPTextConfig(**config)),
        f"tokenizer{suffix}": seeded.build_tokenizer(),
    }


def t5(seed, suffix="", multilingual=False, width=WIDTH):
    """T5 1.1, or UMT5, in which every layer has its own position bias."""
    kind = transformers.UMT5EncoderModel if multilingual else transformers.T5EncoderModel
    config = kind.config_class(
        vocab_size=len(_WORDS),
        d_model=width,
        d_kv=16,
        d_ff=2 * width,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    vocabulary = [(word, -1.0) for word in _WORDS]
    return {
        f"text_encoder{suffix}": model(kind, seed, config=config),
        f"tokenizer{suffix}": transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512),
    }


def letter_tokenizer(*words):
    """A token for each letter, and for each of `words`."""
    letters = ["<pad>", "<unk>", *string.printable]
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, [], unk_token="<unk>"))
    backend.add_tokens(list(words))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def llama(seed, template, length):
    """Llama with grouped keys, and a tokenizer that gives `template` the `length` that its pipeline drops."""
    tokenizer = letter_tokenizer(template[: len(template) - length + 1])
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    return {"text_encoder": model(transformers.LlamaModel, seed, config=config), "tokenizer": tokenizer}


def clip_vision(seed, projection=True):
    """An image encoder and its processor."""
    kind = transformers.CLIPVisionModelWithProjection if projection else transformers.CLIPVisionModel
    config = transformers.CLIPVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=_IMAGE_SIDE,
        patch_size=32,
    )
    processor = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    return model(kind, seed, config=config), processor()
