"""Every model family as a whole pipeline, compiled against eager with the same seed."""

import pytest
import torch

import families
import stretto
from stretto import _core
from stretto.bench.rows import ERROR_BOUNDS
from support import recordings, relative_error

EXACT = ERROR_BOUNDS["exact"]
# How far a whole guided pipeline may stray in a half type, in units of that type's rounding step.
HALF_TYPE_STEPS = 16
# The others run at reduced precision in `make test-full`.
QUICK = ("sdxl", "flux")
AT_REDUCED_PRECISION = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in families.FAMILIES
]
# Each runs a part of what another family does.
CONTAINED = ("klein", "wan22-5b")
ALL = [
    pytest.param(name, marks=pytest.mark.slow) if name in CONTAINED else name for name in families.FAMILIES
]
# Their transformers get only the prompt's own tokens, so its length is a shape.
UNPADDED = ("z-image", "qwen-image")
MASKING = (*UNPADDED, "klein", "klein-reference", "sana", "wan22", "wan22-5b", "wan22-5b-i2v", "ltx")


def components(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def left_to_pytorch(pipe):
    return sorted({f"{each.name}: {each.reason}" for each in stretto.explain(pipe).fallbacks})


@pytest.fixture(scope="module", params=ALL)
def compiled(request):
    """A family's name, its pipeline after one compiled call, and that call's result beside eager's."""
    name = request.param
    pipe = families.build(name)
    expected = families.run(name, pipe)
    return name, pipe, families.run(name, stretto.compile(pipe, strict=True)), expected


def test_the_result_is_eagers(compiled):
    _, _, actual, expected = compiled
    assert expected.std() > 0.2
    assert (expected.abs() == 1).float().mean() < 0.2, "clamped pixels would hide a fault"
    assert relative_error(actual, expected) < EXACT


def test_nothing_is_left_to_pytorch(compiled):
    _, pipe, _, _ = compiled
    assert left_to_pytorch(pipe) == []
    assert stretto.explain(pipe).native_fraction == 1
    for name, part in components(pipe).items():
        assert sum(operation.flops for operation in stretto.explain(part).operations) > 0, name


def test_another_prompt_seed_and_step_count_record_nothing_new(compiled):
    name, pipe, first, _ = compiled
    before = recordings(pipe)
    usual = families.arguments(name)
    other = {
        "generator": torch.Generator().manual_seed(1),
        "num_inference_steps": usual["num_inference_steps"] + 1,
    }
    prompt = "a big owl" if name in UNPADDED else "two blue birds"
    other |= {"prompt": prompt} if "prompt" in usual else {"motion_bucket_id": 20}
    assert relative_error(families.run(name, pipe, **other), first) > 0.1
    assert torch.equal(families.run(name, pipe), first)
    assert recordings(pipe) == before


def test_a_small_fault_in_any_component_would_show(compiled):
    name, pipe, _, expected = compiled
    for component, part in components(pipe).items():
        weights = [(weight, weight.detach().clone()) for weight in part.parameters()]
        try:
            for weight, _ in weights:
                weight.data *= 1.02
            assert relative_error(families.run(name, pipe), expected) > 3 * EXACT, component
        finally:
            for weight, original in weights:
                weight.data.copy_(original)


@pytest.fixture
def same_noise_in_every_dtype(monkeypatch):
    """PyTorch may draw other numbers for a half type."""
    randn = torch.randn
    monkeypatch.setattr(
        torch, "randn", lambda *shape, dtype=None, **rest: randn(*shape, **rest).to(dtype or torch.float32)
    )


def in_float32(name, dtype):
    """The pipeline with weights that `dtype` holds exactly."""
    return families.build(name).to(dtype).to(torch.float32)


@pytest.mark.usefixtures("same_noise_in_every_dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", AT_REDUCED_PRECISION)
def test_half_types_are_near_eager_and_no_further_from_fp32(name, dtype):
    truth = families.run(name, in_float32(name, dtype))
    pipe = families.build(name).to(dtype)
    expected = families.run(name, pipe).float()
    actual = families.run(name, stretto.compile(pipe, strict=True)).float()
    assert left_to_pytorch(pipe) == []
    assert relative_error(actual, expected) < HALF_TYPE_STEPS * torch.finfo(dtype).eps
    # The scheduler rounds alike on both sides, and that can be most of either error.
    assert relative_error(actual, truth) < 1.25 * relative_error(expected, truth)


@pytest.mark.usefixtures("same_noise_in_every_dtype")
@pytest.mark.parametrize("name", AT_REDUCED_PRECISION)
def test_fast_errs_no_more_than_eager_bf16_and_int8_in_proportion(name):
    pipe = in_float32(name, torch.bfloat16)
    truth = families.run(name, pipe)
    eager_error = relative_error(families.run(name, families.build(name).to(torch.bfloat16)).float(), truth)
    bound = min(eager_error, HALF_TYPE_STEPS * torch.finfo(torch.bfloat16).eps)
    for precision in ("fast", "int8"):
        actual = families.run(name, stretto.compile(pipe, precision=precision))
        assert relative_error(actual, truth) < bound * ERROR_BOUNDS[precision] / ERROR_BOUNDS["fast"]
    assert left_to_pytorch(pipe) == []


def batches():
    for name in MASKING:
        for dtype, label in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
            is_quick = name in UNPADDED and dtype == torch.bfloat16
            yield pytest.param(name, dtype, marks=() if is_quick else pytest.mark.slow, id=f"{name}-{label}")


@pytest.mark.parametrize(("name", "dtype"), list(batches()))
def test_a_batch_of_a_short_prompt_and_one_that_leaves_no_padding(name, dtype):
    def run(pipe):
        call = {"prompt": ["a fox", "two blue birds on a wire, at dusk, in the first snow of the year"]}
        if "negative_prompt" in families.arguments(name):
            call["negative_prompt"] = ["", "blur"]
        return families.run(name, pipe, **call).float()

    expected = run(families.build(name).to(dtype))
    actual = run(stretto.compile(families.build(name).to(dtype), strict=True))
    bound = EXACT if dtype == torch.float32 else HALF_TYPE_STEPS * torch.finfo(dtype).eps
    assert len(actual) == 2
    assert max(map(relative_error, actual, expected)) < bound


def decode_causally(pipe, frames):
    return pipe.vae.decode(torch.randn(1, 16, (frames + 3) // 4, 4, 4)).sample


def decode_in_chunks(pipe, frames):
    return pipe.decode_latents(torch.randn(1, frames, 4, 4, 4), frames, decode_chunk_size=4)


def decode_framewise(pipe, frames):
    pipe.vae.use_framewise_decoding = True
    return pipe.vae.decode(torch.randn(1, 16, (frames + 7) // 8, 1, 2)).sample


DECODERS = {
    "wan": (decode_causally, 13),
    "hunyuan-video": (decode_causally, 25),
    "cogvideox": (decode_causally, 25),
    "ltx": (decode_framewise, 33),
    "svd": (decode_in_chunks, 5),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_longer_video_decodes_in_the_same_working_memory(monkeypatch, no_grad, name):
    decode, short = DECODERS[name]
    arenas, make_plan = [], _core.Plan

    def watched_plan(*arguments, **keywords):
        plan = make_plan(*arguments, **keywords)
        arenas.append(plan.arena_bytes)
        return plan

    monkeypatch.setattr(_core, "Plan", watched_plan)
    pipe = families.build(name)
    long = short + 48
    torch.manual_seed(0)
    expected = decode(pipe, long)
    decode(stretto.compile(pipe), short)
    arena, recorded = max(arenas), recordings(pipe)
    torch.manual_seed(0)
    actual = decode(pipe, long)
    assert actual.shape[2] == long
    assert relative_error(actual, expected) < EXACT
    assert max(arenas) == arena
    # A chunk is a view whose strides depend on the video's length, so each length may record its own.
    assert recordings(pipe) - recorded <= recorded
    assert left_to_pytorch(pipe) == []
