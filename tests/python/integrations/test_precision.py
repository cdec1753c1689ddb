"""The reduced precisions, and models loaded in half types, against fp32 eager."""

import copy
import re

import pytest
import torch
import transformers
from diffusers import UNet2DModel
from torch import nn

import stretto
from stretto import _core
from stretto.bench.rows import ERROR_BOUNDS
from stretto.loading.seeded import build_unet, seed_weights
from support import relative_error

pytestmark = pytest.mark.usefixtures("no_grad")


def compiled_copy(module, **options):
    return stretto.compile(copy.deepcopy(module), **options)


def cast(values, dtype):
    return [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in values]


def errors(module, args):
    """Of PyTorch's bf16, and of each of Stretto's precisions."""
    expected = module(*args)[0]
    found = {"bf16": copy.deepcopy(module).bfloat16()(*cast(args, torch.bfloat16))[0].float()}
    found |= {name: compiled_copy(module, precision=name)(*args)[0] for name in ERROR_BOUNDS}
    return {name: relative_error(result, expected) for name, result in found.items()}


def half_errors(module, args, dtype):
    """Of eager and of Stretto, against the rounded weights and inputs in fp32."""
    half, args = copy.deepcopy(module).to(dtype), cast(args, dtype)
    expected = copy.deepcopy(half).float()(*cast(args, torch.float32))[0]
    results = half(*args)[0], stretto.compile(half, strict=True)(*args)[0]
    assert results[1].dtype == dtype
    return [relative_error(result.float(), expected) for result in results]


@pytest.fixture(scope="module")
def unet():
    """Wide enough that every low-precision kernel is chosen."""
    return build_unet("tiny", block_out_channels=(128, 160))


def unet_arguments(unet):
    return torch.randn(2, 4, 16, 16), torch.tensor(500), torch.randn(2, 9, unet.config.cross_attention_dim)


def test_each_precision_keeps_its_bound(unet):
    found = errors(unet, unet_arguments(unet))
    assert all(found[name] < bound for name, bound in ERROR_BOUNDS.items()), found


@pytest.mark.parametrize(
    ("dtype", "precision", "arithmetic"),
    [
        (torch.float32, "fast", "in (bf16|int16)"),
        (torch.float32, "int8", "in int8"),
        (torch.bfloat16, "exact", "in (bf16|int16)"),
        (torch.float16, "exact", "in int16"),
    ],
)
def test_the_bounds_are_kept_by_the_fast_arithmetic(unet, dtype, precision, arithmetic, monkeypatch):
    if not {"avx512_vnni", "avx_vnni"} & set(_core.cpu_features()):
        pytest.skip("this CPU has no integer dot products")
    monkeypatch.setenv("STRETTO_PRODUCTS", "stretto")
    module = compiled_copy(unet, precision=precision).to(dtype)
    module(*cast(unet_arguments(unet), dtype))
    linear = [each for each in stretto.explain(module).operations if each.name == "linear"]
    fast = sum(each.flops for each in linear if re.search(arithmetic, each.detail))
    assert fast > 0.8 * sum(each.flops for each in linear)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_model_errs_no_more_than_eager(unet, dtype):
    eager_error, error = half_errors(unet, unet_arguments(unet), dtype)
    assert error <= eager_error


@pytest.mark.parametrize("precision", ERROR_BOUNDS)
def test_a_changed_weight_takes_effect_at_the_next_call(precision):
    plain = seed_weights(nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 1))).eval()
    module = compiled_copy(plain, precision=precision)
    x = torch.randn(1, 128, 24, 24)
    module(x)
    for each in (*plain, *module):
        each.weight.data[3] *= -5
    assert relative_error(module(x), plain(x)) < ERROR_BOUNDS[precision]
    assert stretto.explain(module).recordings == 1


def test_freezing_changes_no_result_and_lasts_until_the_next_compile():
    plain = seed_weights(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))).eval()
    live, frozen = (compiled_copy(plain, precision="fast", freeze=freeze) for freeze in (False, True))
    for rows in (20, 20, 33):
        x = torch.randn(rows, 64)
        assert torch.equal(frozen(x), live(x))
    for module in (live, frozen):
        module[0].weight.data.neg_()
    stretto.compile(frozen, precision="fast", freeze=True)
    assert torch.equal(frozen(x), live(x))


def test_an_outlier_in_one_sample_does_not_touch_another():
    module = stretto.compile(seed_weights(nn.Linear(256, 256)).eval(), precision="int8")
    x = torch.randn(2, 100, 256)
    before = module(x)[0]
    x[1, :, 7] = 1e6
    assert torch.equal(module(x)[0], before)


def test_releasing_frozen_weights_loses_nothing(tmp_path):
    plain = seed_weights(nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256))).eval()
    plain.register_buffer("alias", plain[0].weight.data[3:5])
    module = compiled_copy(plain, precision="int8", freeze=True)
    module.alias = module[0].weight.data[3:5]
    x = torch.randn(40, 256)
    expected = module(x)
    converts = any(" in " in each.detail for each in stretto.explain(module).operations)
    assert stretto.release() > 0
    assert _core.arena_bytes_held() == 0

    assert stretto.release(module, folder=tmp_path) == (2 * 256 * 512 * 4 if converts else 0)
    assert stretto.release(module, folder=tmp_path) == 0
    assert list(tmp_path.iterdir()) == []
    assert torch.equal(module(x), expected)
    assert stretto.explain(module).recordings == 1
    assert relative_error(module(x[:1]), plain(x[:1])) < ERROR_BOUNDS["exact"]
    assert torch.equal(stretto.restore(module)(x), plain(x))
    module[0].weight.data.zero_()
    assert not module.alias.any()


def test_releasing_leaves_live_weights_alone_and_checks_its_folder(tmp_path):
    module = stretto.compile(nn.Linear(256, 256).eval(), precision="int8")
    module(torch.randn(40, 256))
    address = module.weight.data_ptr()
    stretto.release(module)
    assert module.weight.data_ptr() == address
    with pytest.raises(ValueError, match=r"folder must be a folder that exists; got .*missing"):
        stretto.release(module, folder=tmp_path / "missing")


def test_products_that_onednn_takes_are_named_and_pass_strict(unet, monkeypatch):
    monkeypatch.setenv("STRETTO_PRODUCTS", "onednn")
    half = copy.deepcopy(unet).bfloat16()
    args = cast(unet_arguments(unet), torch.bfloat16)
    expected = copy.deepcopy(half).float()(*cast(args, torch.float32)).sample
    eager_error = relative_error(half(*args).sample.float(), expected)
    result = stretto.compile(half, strict=True)(*args).sample
    assert relative_error(result.float(), expected) <= eager_error
    assert torch.equal(half(*args).sample, result)
    assert {each.reason for each in stretto.explain(half).fallbacks} == {_core.HANDED_TO_ONEDNN}


def test_attention_that_is_handed_over_keeps_pytorchs_fast_kernel(monkeypatch):
    class Transposed(nn.Module):
        def forward(self, x):
            heads = x.sin().mT
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    monkeypatch.setenv("STRETTO_PRODUCTS", "onednn")
    module, x = stretto.compile(Transposed().eval()), torch.randn(1, 4, 64, 512).bfloat16()
    assert relative_error(module(x).float(), Transposed()(x.float())) < 1e-2
    with torch.profiler.profile() as profile:
        module(x)
    assert any("flash_attention" in event.name for event in profile.events())


def test_freezing_keeps_no_argument():
    class Product(nn.Module):
        def forward(self, x, weight):
            return nn.functional.linear(x, weight)

    module = stretto.compile(Product().eval(), precision="fast", freeze=True)
    for _ in range(2):
        x, weight = torch.randn(20, 64), torch.randn(64, 64)
        assert relative_error(module(x, weight), x @ weight.T) < ERROR_BOUNDS["fast"]


def smooth_images():
    return (nn.functional.interpolate(torch.randn(4, 3, 28, 28), size=224, mode="bilinear"),)


def sentence(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = "A red fox sits on a mossy rock at dawn, while mist rises from the lake behind it. "
    return (tokenizer([text * 3], return_tensors="pt").input_ids,)


T5, DECODER = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
PRETRAINED = {
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, smooth_images),
    "google/vit-base-patch16-224": (transformers.AutoModelForImageClassification, smooth_images),
    T5: (transformers.T5EncoderModel, lambda: sentence(T5)),
    DECODER: (transformers.AutoModel, lambda: sentence(DECODER)),
    "google/ddpm-cifar10-32": (UNet2DModel, lambda: (torch.randn(4, 3, 32, 32), torch.tensor(500))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_trained_weights_are_safe(name):
    kind, arguments = PRETRAINED[name]
    try:
        module = kind.from_pretrained(name).float().eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    if name == DECODER:
        module.config.use_cache = False  # as a pipeline's text encoder
    args = arguments()
    found = errors(module, args)
    found |= zip(
        ("loaded as bf16, eager", "loaded as bf16"), half_errors(module, args, torch.bfloat16), strict=True
    )
    print(name, {key: f"{value:.1e}" for key, value in found.items()})
    assert found["loaded as bf16"] <= found["loaded as bf16, eager"]
    assert found["fast"] <= 1.5 * found["bf16"]
    assert found["int8"] < ERROR_BOUNDS["int8"]
