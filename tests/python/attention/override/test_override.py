"""A backend holds in every way that a call can run, and for every model."""

import copy
import pickle

import accelerate
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import nn
from torch.nn import functional

import sparse_models as reference
import stretto
from families import bare
from stretto import _core
from stretto.attention import Attention, AttentionConfig, add_backend, get_backend, registry
from stretto.attention.override import backends
from support import Function, assert_all_native, assert_close, reasons, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")

TOLERANCE = 2e-5
TILE, WINDOWS = (2, 2, 2), [(1, 1, 3), (3, 1, 1)]
CONFIG = AttentionConfig("sliding_tile", tile=TILE, window=WINDOWS)
RULE = reference.sliding_tile(TILE, WINDOWS)


def expected(model, call, rule=RULE):
    with reference.following([model], bare.GRID, lambda layer: rule):
        return model(**call)[0]


@pytest.fixture
def wan():
    """A compiled model, the arguments of a call, and what it should give."""
    model, call = bare.build("wan")
    with torch.no_grad():
        wanted = expected(model, call)
        assert relative_error(model(**call)[0], wanted) > 0.01
    return stretto.compile(model, attention=CONFIG), call, wanted


@pytest.fixture
def plugins():
    yield add_backend
    registry.forget()


def names(model):
    return {each.name for each in stretto.explain(model).operations if "attention" in each.name}


@pytest.mark.parametrize(
    "name", ["wan-by-token", "vace", "chronoedit", "hunyuan-video-i2v", "cogvideox", "ltx"]
)
def test_the_grid_and_the_text_come_from_the_model(name):
    model, call = bare.build(name)
    rule = reference.top_tiles(TILE, 0.7)
    wanted = expected(reference.add_gates(model, in_block=False), call, rule)
    stretto.compile(model, attention=AttentionConfig("video_sparse", tile=TILE, sparsity=0.7))
    assert relative_error(model(**call)[0], wanted) < TOLERANCE


def test_the_default_window_grows_with_the_picture():
    backend, config = get_backend("sliding_tile"), AttentionConfig("sliding_tile")
    grids = [(1, 8, 8), (21, 30, 52), (30, 48, 80), (61, 90, 160)]
    windows = [backends.sparse_call(backend, config, 0, grid)[1]["window"] for grid in grids]
    assert windows == [(3, 3, 3), (3, 3, 3), (3, 3, 5), (5, 7, 11)]


def test_padding_may_lie_anywhere_in_the_text_but_a_mask_may_hide_no_more():
    model, call = bare.build("hunyuan-video")
    hidden = [105, 107]

    def hide(attention, args, kwargs):
        mask = torch.ones_like(kwargs["attention_mask"]).index_fill(-1, torch.tensor(hidden), False)
        return args, kwargs | {"attention_mask": mask}

    for _, attention in reference.self_attentions(model):
        attention.register_forward_pre_hook(hide, with_kwargs=True)
    wanted = expected(model, call)
    assert relative_error(stretto.compile(model, attention=CONFIG)(**call)[0], wanted) < TOLERANCE
    hidden.append(3)
    with pytest.raises(ValueError, match="hides only the text's padding"):
        model(**call)


class Custom(WanAttnProcessor):
    pass


def _replace_forward(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks[1].register_forward_hook(lambda *_: None),
        lambda model: model.blocks[0].attn1.set_processor(Custom()),
        lambda model: _replace_forward(model.blocks[0].attn1),
        lambda model: model.fuse_qkv_projections(),
        lambda model: accelerate.cpu_offload(model, torch.device("cpu")),
        lambda model: stretto.restore(model.blocks[0]),
        lambda model: stretto.compile(model.blocks[0]),
        lambda model: model.blocks.__setitem__(0, bare.build("wan")[0].blocks[0]),
    ],
    ids=[
        "hook",
        "processor",
        "forward",
        "fused",
        "offloaded",
        "restored block",
        "compiled block",
        "new block",
    ],
)
def test_a_changed_model_stays_sparse_and_in_the_kernels(wan, change):
    model, call, wanted = wan
    change(model)
    assert relative_error(model(**call)[0], wanted) < TOLERANCE
    assert not [each for each in stretto.explain(model).fallbacks if each.name.endswith(" attention")]


def test_a_split_model_records_each_grid(wan):
    model, call, wanted = wan
    model.blocks[1].register_forward_hook(lambda *_: None)
    turned = call | {"hidden_states": call["hidden_states"].transpose(3, 4).contiguous()}  # as many tokens
    model(**turned)
    assert relative_error(model(**call)[0], wanted) < TOLERANCE


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_those_of_sparse_attention(checkpointing):
    (ours, call), (theirs, _) = bare.build("wan"), bare.build("wan")
    stretto.compile(ours, attention=CONFIG, strict=True)
    if checkpointing:
        ours.enable_gradient_checkpointing()
    with torch.enable_grad():
        for output in (ours(**call)[0], expected(theirs, call)):
            output.square().sum().backward()
    gradients = [model.blocks[0].attn1.to_k.weight.grad for model in (ours, theirs)]
    assert relative_error(*gradients) < 10 * TOLERANCE
    assert "sliding_tile attention (PyTorch)" in str(stretto.explain(ours))


def test_copies_holders_and_dynamo_keep_the_backend(wan):
    model, call, wanted = wan
    holder = stretto.compile(Function(bare.build("wan")[0]))
    holder(**call)
    stretto.compile(holder.function, attention=CONFIG)
    whole = stretto.compile(Function(bare.build("wan")[0]), attention=CONFIG, strict=True)
    unpickled = pickle.loads(pickle.dumps(stretto.compile(bare.build("wan")[0], attention=CONFIG)))
    for each in (copy.deepcopy(model), unpickled, holder, whole, torch.compile(model, backend="eager")):
        assert relative_error(each(**call)[0], wanted) < TOLERANCE


def test_lower_precisions_stay_near(wan):
    model, call, wanted = wan
    with torch.autocast("cpu"):
        assert 1e-4 < relative_error(model(**call)[0].float(), wanted) < 0.03
    stretto.compile(model, attention=CONFIG, precision="fast")
    assert relative_error(model(**call)[0], wanted) < 0.015
    halves = {name: each.bfloat16() if "states" in name else each for name, each in call.items()}
    assert relative_error(model.bfloat16()(**halves)[0].float(), wanted) < 0.03
    assert_all_native(model)


@pytest.mark.parametrize("is_split", [False, True])
def test_the_backends_kernels_get_the_precision(wan, is_split, monkeypatch):
    model, call, _ = wan
    if is_split:
        for _, attention in reference.self_attentions(model):
            attention.set_processor(Custom())
    seen, kernel = [], _core.AttentionCall
    monkeypatch.setattr(_core, "AttentionCall", lambda *given: seen.append(given[2]) or kernel(*given))
    for precision in ("int8", "fast", "exact"):
        stretto.compile(model, attention=CONFIG, precision=precision)
        seen.clear()
        model(**call)
        assert seen == [precision] * 2


def test_attention_that_cannot_be_made_sparse_is_an_error(wan):
    model, call, _ = wan
    with pytest.raises(RuntimeError, match="outside its model's compiled forward"):
        model.blocks[0].attn1(torch.zeros(1, 105, 32))
    model.blocks[1].attn1.set_processor(lambda attention, states, *_: states)
    with pytest.raises(
        ValueError, match=r"'sliding_tile' cannot be applied to blocks.1.attn1.*does not call"
    ):
        model(**call)
    model.blocks[1].attn1.set_processor(
        lambda *given: WanAttnProcessor()(*given) + WanAttnProcessor()(*given)
    )
    with pytest.raises(ValueError, match="attends more than once"):
        model(**call)
    with pytest.raises(
        RuntimeError, match="dense_steps needs the model to be called by a diffusers pipeline"
    ):
        stretto.compile(model, attention=AttentionConfig("sage", dense_steps=1))(**call)
    model, call = bare.build("ltx")
    with pytest.raises(ValueError, match="tokens that fill a grid, but these 105"):
        stretto.compile(model, attention=CONFIG)(**call | {"num_frames": 2})


def _attend_twice(x):
    """To all of the tokens, and to a few."""
    whole = functional.scaled_dot_product_attention(x, x, x).transpose(1, 2).view(1, 300, 64)
    return whole, functional.scaled_dot_product_attention(x, x[:, :, :9], x[:, :, :9], is_causal=True)


def test_sage_takes_the_large_attentions_of_any_model():
    x = torch.randn(1, 300, 2, 32).transpose(1, 2)
    model = stretto.compile(Function(_attend_twice), attention="sage", strict=True)
    large, small = model(x)
    assert torch.equal(large, get_backend("sage")(x, x, x).transpose(1, 2).flatten(2))
    assert_close(small, _attend_twice(x)[1])
    assert names(model) == {"sage attention", "flash attention"}


def test_flash_is_the_plans_own_and_native_is_pytorchs():
    x = torch.randn(1, 300, 2, 32).transpose(1, 2)
    for backend in ("flash", "native"):
        model = stretto.compile(Function(_attend_twice), attention=backend)
        assert_close(model(x), _attend_twice(x))
        assert names(model) == {f"{backend} attention"}
        assert ("native backend" in reasons(model)) == (backend == "native")
    with pytest.raises(stretto.FallbackError, match="native attention"):
        stretto.compile(model, attention="native", strict=True)(x)


def test_a_plugin_gets_the_grid_and_its_options(plugins):
    @plugins
    class Frames(Attention):
        name, lossy, needs_grid = "frames", True, True

        def __call__(self, query, key, value, *, grid, scale, count):
            frame = reference.tile_coordinates(grid, (count, 100, 100))[:, 0]
            return functional.scaled_dot_product_attention(
                query, key, value, frame[:, None] == frame, scale=scale
            )

    model, call = bare.build("wan")
    wanted = expected(model, call, reference.sliding_tile((2, 100, 100), [(1, 1, 1)]))
    stretto.compile(model, attention=AttentionConfig("frames", count=2))
    assert relative_error(model(**call)[0], wanted) < TOLERANCE
    assert reasons(model).startswith("frames is not one of Stretto's kernels")
    model, call = bare.build("hunyuan-video")
    with pytest.raises(ValueError, match="lacks the feature text"):
        stretto.compile(model, attention=AttentionConfig("frames", count=2))(**call)


def test_a_call_that_a_dense_plugin_cannot_take_stays_exact(plugins, caplog):
    @plugins
    class Doubled(Attention):
        name = "doubled"

        def __call__(self, query, key, value, *, scale):
            return 2 * functional.scaled_dot_product_attention(query, key, value, scale=scale)

    x = torch.randn(1, 300, 2, 32).transpose(1, 2)
    whole, causal = _attend_twice(x)
    holder = Function(nn.Sequential(Function(_attend_twice)))
    holder.function[0].register_forward_hook(lambda *_: None)
    assert_close(stretto.compile(holder, attention="doubled")(x), (2 * whole, causal))
    assert "lacks the feature causal" in caplog.text
