"""Text encoders, their masks, and the hooks that collect their hidden states."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.utils.import_utils import is_tracing

import stretto
from families import decoders, parts
from stretto.integrations.transformers import tracing_announced
from stretto.loading.seeded import build_text_encoder
from support import assert_all_native, assert_close, eager, recordings, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")
TOKENS = torch.tensor([[0, 5, 999, 7, 7, 1], [0, 9, 8, 7, 999, 1]])


def check(encoder, **options):
    actual, expected = encoder(TOKENS, **options), eager(encoder, TOKENS, **options)
    assert type(actual) is type(expected)
    assert_close(actual, expected)


@pytest.mark.parametrize("eos_token_id", [2, 7])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_clip_is_wholly_native_with_every_option(eos_token_id, attention):
    encoder = build_text_encoder(eos_token_id=eos_token_id, attn_implementation=attention)
    stretto.compile(encoder, strict=True)
    check(encoder)
    check(encoder, return_dict=False)
    for visible in (6, 4):
        check(encoder, attention_mask=(torch.arange(6) < visible).long().repeat(2, 1))
    check(encoder, output_hidden_states=True)
    check(encoder)
    assert recordings(encoder) == 4
    assert_all_native(encoder)


def test_hidden_states_are_collected_when_the_model_is_split():
    encoder = stretto.compile(build_text_encoder())
    next(m for name, m in encoder.named_modules() if name.endswith("final_layer_norm")).register_forward_hook(
        lambda *_: None
    )
    check(encoder)
    for _ in range(2):
        check(encoder, output_hidden_states=True)
    assert stretto.explain(encoder).native_fraction > 0.99


def test_new_token_embeddings_take_effect():
    encoder = stretto.compile(build_text_encoder(), strict=True)
    check(encoder)
    encoder.resize_token_embeddings(1001, mean_resizing=False)
    encoder.get_input_embeddings().weight.data[5] = 1
    check(encoder)


HIDDEN = {"output_hidden_states": True}
# Each with the options that a pipeline gives it. Without `use_cache=False`, a decoder also returns a cache.
ENCODERS = {
    "qwen3 in klein": (decoders.qwen3, HIDDEN | {"use_cache": False}),
    "qwen3 in z-image": (lambda seed: decoders.qwen3(seed, transformers.Qwen3Model), HIDDEN),
    "qwen2.5-vl": (decoders.qwen25_vl, HIDDEN),
    "gemma2": (decoders.gemma2, {}),
    "gemma2 with capped scores": (lambda seed: decoders.gemma2(seed, attn_implementation="eager"), {}),
    "gemma3": (decoders.gemma3, HIDDEN),
    "t5": (parts.t5, {}),
    "umt5": (lambda seed: parts.t5(seed, multilingual=True), {}),
}
_POSITIONS = torch.arange(11)
MASKS = [
    torch.ones(2, 11, dtype=torch.bool),
    _POSITIONS.lt(torch.tensor([[9], [3]])),
    _POSITIONS.ge(torch.tensor([[0], [7]])),
]


def states(encoder, mask, options, run=lambda module, **call: module(**call)):
    """All that a pipeline may read, at the tokens that are not padding."""
    tokens = torch.randint(2, 90, mask.shape, generator=torch.Generator().manual_seed(0))
    output = run(encoder, input_ids=tokens, attention_mask=mask, **options)
    return [each[mask.bool()] for each in (output[0], *(output.hidden_states or ()))]


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64], ids=["bool", "int"])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_native_with_any_padding_from_one_recording(name, mask_type):
    build, options = ENCODERS[name]
    encoder = stretto.compile(build(0)["text_encoder"], strict=True)
    for mask in MASKS:
        call = (encoder, mask.to(mask_type), options)
        assert_close(states(*call), states(*call, eager))
    assert recordings(encoder) == 1
    assert_all_native(encoder)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_in_bfloat16_is_as_accurate_as_eager(name):
    build, options = ENCODERS[name]
    encoder = stretto.compile(build(0)["text_encoder"].bfloat16(), strict=True)
    truth = states(build(0)["text_encoder"].bfloat16().float(), MASKS[1], options)[0]
    actual, expected = states(encoder, MASKS[1], options)[0], states(encoder, MASKS[1], options, eager)[0]
    assert relative_error(actual.float(), truth) <= relative_error(expected.float(), truth)


def test_with_a_picture_only_qwens_language_model_is_recorded_whole():
    encoder = stretto.compile(decoders.qwen25_vl(0)["text_encoder"])
    tokens = torch.tensor([[5, decoders.VISION_START, *[decoders.IMAGE_TOKEN] * 4, decoders.VISION_END, 9]])
    picture = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    call = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **picture, **HIDDEN}
    assert_close(encoder(**call).hidden_states, eager(encoder, **call).hidden_states)
    report = stretto.explain(encoder)
    assert any("visual" in each.scope for each in report.fallbacks)
    assert [each for each in report.fallbacks if "language_model" in each.scope] == []
    assert any(each.name == "attention" and each.native for each in report.operations)


def test_only_the_recording_thread_is_told_that_it_traces():
    mask = MASKS[0]
    with tracing_announced(), ThreadPoolExecutor(1) as other:
        assert is_tracing(mask)
        assert not is_tracing(None)
        assert not other.submit(is_tracing, mask).result()
    assert not is_tracing(mask)
