"""Sparse backends in compiled pipelines, against eager ones that are given a mask of tokens."""

import pytest
import torch

import families
import loras
import sparse_models as reference
import stretto
from stretto.attention import AttentionBackend, AttentionConfig
from support import assert_all_native, recordings, relative_error

TOLERANCE = 1e-4
GRID = (5, 5, 7)
TILE = (2, 2, 2)
WINDOWS = [(1, 3, 3), (3, 1, 3)]
CHUNKS = [(2, 5, 7), (5, 3, 2)]
# Each backend's configuration, and its rule for a layer.
BACKENDS = {
    "sliding_tile": (
        AttentionConfig("sliding_tile", tile=TILE, layers=[{"window": WINDOWS}, {"window": (1, 1, 3)}]),
        lambda layer: reference.sliding_tile(TILE, [(1, 1, 3)] if layer % 2 else WINDOWS),
    ),
    "video_sparse": (
        AttentionConfig("video_sparse", tile=TILE, sparsity=0.8),
        lambda layer: reference.top_tiles(TILE, 0.8),
    ),
    "mixture": (
        AttentionConfig("video_sparse", mixture=True, top_k=2, layers=[{"chunk": 2}, {"chunk": (3, 2)}]),
        lambda layer: reference.mixture(CHUNKS[layer % 2], 2),
    ),
}


def latents(family, pipe, grid=GRID, **changes):
    in_time, in_space = (8, 32) if family == "ltx" else (4, 16)
    size = {
        "num_frames": (grid[0] - 1) * in_time + 1,
        "height": grid[1] * in_space,
        "width": grid[2] * in_space,
    }
    return families.run(family, pipe, **{"output_type": "latent", **size, **changes})


def transformers(pipe):
    return [part for name, part in pipe.components.items() if name.startswith("transformer") and part]


def expected(family, pipe, rule_for, grid=GRID, **changes):
    with reference.following(transformers(pipe), grid, rule_for):
        return latents(family, pipe, grid, **changes)


def calls(pipe, name):
    return {o.component: o.calls for o in stretto.explain(pipe).operations if o.name == name}


QUICK = [
    *(("wan", backend) for backend in BACKENDS),
    *(("hunyuan-video", backend) for backend in BACKENDS),
    ("wan22", "sliding_tile"),
    ("cogvideox", "video_sparse"),
]
CASES = [
    pytest.param(family, backend, marks=() if (family, backend) in QUICK else pytest.mark.slow)
    for family in ("wan", "wan-i2v", "wan22", "hunyuan-video", "cogvideox", "ltx")
    for backend in BACKENDS
]


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_a_pipeline_follows_the_backends_definition(family, backend):
    pipe, (config, rule_for) = families.build(family), BACKENDS[backend]
    wanted = expected(family, pipe, rule_for)
    assert relative_error(latents(family, pipe), wanted) > 100 * TOLERANCE
    stretto.compile(pipe, attention=config)
    assert relative_error(latents(family, pipe), wanted) < TOLERANCE

    report = stretto.explain(pipe)
    assert [each for each in report.fallbacks if each.scope.startswith("transformer")] == []
    assert f"{config.backend} attention" in str(report)
    sparse = calls(pipe, f"{config.backend} attention")
    assert set(sparse) == ({"transformer", "transformer_2"} if family == "wan22" else {"transformer"})


def test_full_density_is_dense_attention_and_compiling_again_switches_backends():
    pipe = families.build("wan")
    pixels = families.run("wan", pipe)
    dense = latents("wan", pipe)
    for config in (
        AttentionConfig("sliding_tile", tile=TILE, window=(3, 3, 5)),
        AttentionConfig("video_sparse", tile=TILE, sparsity=0),
        AttentionConfig("video_sparse", mixture=True, top_k=100),
    ):
        assert relative_error(latents("wan", stretto.compile(pipe, attention=config)), dense) < TOLERANCE
    stretto.compile(pipe, attention=AttentionBackend.SLIDING_TILE, strict=True)  # one tile holds this video
    assert relative_error(families.run("wan", pipe), pixels) < TOLERANCE
    assert_all_native(pipe)

    sparse = latents("wan", stretto.compile(pipe, attention="video_sparse"))
    assert relative_error(sparse, dense) > 100 * TOLERANCE
    assert relative_error(latents("wan", stretto.compile(pipe)), dense) < TOLERANCE
    before = recordings(pipe)
    assert torch.equal(latents("wan", stretto.compile(pipe, attention="video_sparse")), sparse)
    assert recordings(pipe) == before
    assert torch.equal(latents("wan", stretto.restore(pipe)), dense)
    assert not any("forward" in vars(module) for module in pipe.transformer.modules())


def test_the_first_steps_and_layers_stay_dense():
    pipe, rule, steps = families.build("wan22"), reference.sliding_tile(TILE, WINDOWS), []

    def count(pipe, step, timestep, tensors):
        steps.append(step)
        return tensors

    call = {"num_inference_steps": 4, "callback_on_step_end": count}
    wanted = expected("wan22", pipe, lambda layer: rule if layer >= 1 and len(steps) >= 3 else None, **call)
    assert relative_error(latents("wan22", pipe, **call), wanted) > 20 * TOLERANCE
    config = AttentionConfig("sliding_tile", tile=TILE, window=WINDOWS, dense_steps=3, dense_layers=1)
    stretto.compile(pipe, attention=config)
    for _ in range(2):
        assert relative_error(latents("wan22", pipe, **call), wanted) < TOLERANCE
    assert calls(pipe, "sliding_tile attention") == {"transformer_2": 4}  # with and without the prompt, twice


def test_gates_loras_sizes_and_a_new_transformer_keep_the_backend():
    ours, theirs = families.build("wan"), families.build("wan")
    config, rule_for = BACKENDS["video_sparse"]
    stretto.compile(ours, attention=config)
    last = latents("wan", ours)

    def check(change, grid=GRID):
        nonlocal last
        for pipe in (ours, theirs):
            change(pipe)
        wanted = expected("wan", theirs, rule_for, grid)
        assert relative_error(latents("wan", ours, grid), wanted) < TOLERANCE
        assert wanted.shape != last.shape or relative_error(wanted, last) > 20 * TOLERANCE
        last = wanted

    check(lambda pipe: reference.add_gates(pipe.transformer))
    check(loras.load("style", 3))
    check(lambda pipe: pipe.set_adapters("style", 0.3))
    check(lambda pipe: None, (2, 7, 4))
    check(lambda pipe: setattr(pipe, "transformer", families.build("wan", 1).transformer))
    assert_all_native(ours)
