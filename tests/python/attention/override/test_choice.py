"""What `stretto.compile` accepts as `attention`."""

import pytest
import torch

import families
import stretto
from families import bare
from stretto.attention import AttentionConfig
from stretto.capture import installation
from support import Block

pytestmark = pytest.mark.usefixtures("no_grad")


def tiles(**options):
    return lambda: {"attention": AttentionConfig("sliding_tile", **options)}


@pytest.fixture(scope="module")
def wan():
    return bare.build("wan")[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            lambda: {"attention": "sparse"},
            ValueError,
            "attention is 'sparse', but there are only.*would work: ",
        ),
        (lambda: {"attention": "block"}, ValueError, "takes a paged cache"),
        (
            lambda: {"attention": 3},
            TypeError,
            "attention must be a backend's name or an AttentionConfig; got 3",
        ),
        (lambda: {"attention": AttentionConfig("flash", dense_steps=1)}, ValueError, "need a lossy backend"),
        (
            lambda: {"attention": AttentionConfig("sage", window=(1, 1))},
            TypeError,
            "sage are none; got window",
        ),
        (lambda: {"attention": AttentionConfig("video_sparse", sparsity=90)}, ValueError, "sparsity must be"),
        (
            lambda: {"attention": AttentionConfig("video_sparse", chunk=2)},
            TypeError,
            "top_k, tile; got chunk",
        ),
        (tiles(sparsity=0.5), TypeError, "the options of sliding_tile are window, tile; got sparsity"),
        (tiles(grid=(1, 1, 1)), TypeError, "got grid"),
        (tiles(window=[(1, 1, 1)] * 3), ValueError, "one for each of the 2 heads; got 3"),
        (tiles(window=object()), TypeError, "window must be a number, a string or lists of those"),
        (tiles(layers=[{}, {"tile": (0, 1, 1)}]), ValueError, "tile must be 3 whole numbers"),
        (tiles(layers=[{}] * 3), ValueError, "layers must have at most the 2 entries"),
        (tiles(layers={}), TypeError, "layers must be a list of dicts"),
        (tiles(dense_steps=-1), ValueError, "dense_steps must be a whole number, 0 or more"),
        (lambda: {"exchange": "ring"}, ValueError, "exchange needs sequence_parallel"),
        (lambda: {"exchange": "tree"}, ValueError, "exchange must be one of"),
        (lambda: {"sequence_parallel": True}, RuntimeError, "sequence_parallel needs torch.distributed"),
    ],
)
def test_a_bad_choice_says_why_and_changes_nothing(wan, arguments, error, message):
    with pytest.raises(error, match=message):
        stretto.compile(wan, **arguments())
    assert installation.find(wan) == []


def test_a_sparse_backend_needs_a_video_model():
    pipe = stretto.compile(families.build("flux"), precision="fast")
    with pytest.raises(
        ValueError, match=r"needs one of WanTransformer3DModel.*FluxTransformer2DModel.*flash and"
    ):
        stretto.compile(pipe, attention="sliding_tile")
    assert installation.find(pipe.transformer)[0].options.precision == "fast"


def test_a_lossy_backend_leaves_encoders_and_vaes_exact():
    pipe = stretto.compile(families.build("sd15"), attention="sage")
    families.run("sd15", pipe, height=128, width=128, num_inference_steps=1)
    lossy = {each.component for each in stretto.explain(pipe).operations if each.name == "sage attention"}
    assert lossy == {"unet"}


def test_the_variable_stands_in_for_the_argument_where_it_can(monkeypatch, caplog):
    model, call = bare.build("wan")
    dense = stretto.compile(model)(**call)[0]
    asked = stretto.compile(model, attention="video_sparse")(**call)[0]
    monkeypatch.setenv("STRETTO_ATTENTION_BACKEND", "video_sparse")
    assert torch.equal(stretto.compile(model)(**call)[0], asked)
    assert torch.equal(stretto.compile(model, attention="flash")(**call)[0], dense)
    assert not torch.equal(asked, dense)
    stretto.compile(Block())
    assert "STRETTO_ATTENTION_BACKEND is 'video_sparse', but that needs one of" in caplog.text
    monkeypatch.setenv("STRETTO_ATTENTION_BACKEND", "flush")
    with pytest.raises(ValueError, match="STRETTO_ATTENTION_BACKEND is 'flush'"):
        stretto.compile(Block())


def test_a_config_is_a_value():
    window = [1, 3, 3]
    config = AttentionConfig("sliding_tile", window=window, dense_steps=2)
    window[0] = 5
    assert config == AttentionConfig("Sliding_Tile", window=torch.tensor([1, 3, 3]), dense_steps=2)
    assert repr(config) == "AttentionConfig('sliding_tile', dense_steps=2, window=(1, 3, 3))"
