"""Real sizes and trained weights, against eager."""

import pytest
import torch
import transformers
from diffusers import UNet2DModel

import stretto
from stretto.loading.seeded import build_unet, build_vae
from support import assert_all_native, assert_recorded_whole, eager, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_grad")]
TOLERANCE = 1e-4
SIZES = pytest.mark.parametrize(("batch", "height", "width"), [(1, 512, 512), (1, 520, 776), (3, 512, 512)])


def check(module, *args, **kwargs):
    actual, expected = module(*args, **kwargs), eager(module, *args, **kwargs)
    error = relative_error(*(x if torch.is_tensor(x) else x[0] for x in (actual, expected)))
    print(f"{type(module).__name__}: error {error:.1e}, native {stretto.explain(module).native_fraction:.2%}")
    assert error < TOLERANCE


@pytest.fixture(scope="module")
def unet():
    return stretto.compile(build_unet("sd15"), strict=True)


@SIZES
def test_sd15_unet(unet, batch, height, width):
    check(
        unet, torch.randn(batch, 4, height // 8, width // 8), torch.tensor(981), torch.randn(batch, 77, 768)
    )
    assert_all_native(unet)


@SIZES
def test_sd15_vae(batch, height, width):
    vae = stretto.compile(build_vae("sd15"), strict=True)
    check(vae.decoder, torch.randn(batch, 4, height // 8, width // 8))
    check(vae.encoder, torch.rand(batch, 3, height, width) * 2 - 1)
    assert_all_native(vae)


def load(kind, name):
    try:
        return stretto.compile(kind.from_pretrained(name).eval())
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_pretrained_classifier(name):
    model = load(transformers.AutoModelForImageClassification, name)
    check(model, torch.nn.functional.interpolate(torch.randn(2, 3, 28, 28), size=224, mode="bilinear"))
    assert_recorded_whole(model)
    assert stretto.explain(model).native_fraction > 0.99


def test_pretrained_t5_encoder():
    model = load(transformers.T5EncoderModel, "google/flan-t5-small")
    mask = (torch.arange(150) < torch.tensor([[150], [90]])).long()
    check(model, torch.randint(2, 32000, (2, 150)), attention_mask=mask)
    assert_all_native(model)


def test_pretrained_ddpm():
    model = load(UNet2DModel, "google/ddpm-cifar10-32")
    for timestep in (999, 10):
        check(model, torch.randn(2, 3, 32, 32), timestep)
    assert_all_native(model)
