"""`stretto bench products`."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from stretto.bench import machine, survey, workload
from stretto.bench.inputs import relative_error
from stretto.bench.presets import PRESETS
from stretto.bench.products import measure, rivals, shapes
from stretto.bench.products.shapes import Product


def products_of(*models):
    return shapes.collect(None, {model: asdict(PRESETS[model].shape) for model in models})


def test_a_quick_run_sets_each_kind_beside_its_rivals(bench_here, monkeypatch):
    monkeypatch.setattr(machine, "l3_bytes", lambda: 1 << 20)
    monkeypatch.setenv("STRETTO_PRODUCTS", "onednn")
    out = bench_here("products", "--models", "tiny", "--quick", "--rounds", 2, "--json", "out.json")
    products = json.loads(Path("out.json").read_text())["products"]
    assert [(each["shape"]["kind"], *each["seconds"]) for each in products] == [
        ("linear", "stretto", "as called", "packed"),
        ("conv", "stretto", "as called", "packed"),
        ("attention", "stretto", "as called"),
        ("linear", "stretto", "packed int8"),
        ("conv", "stretto", "packed int8"),
        ("attention", "stretto", "as called"),
    ]
    for each in products:
        assert max(each["errors"].values()) < 3e-2
        assert each["rival"] != "stretto" and each["stretto"]["share_of_peak"] > 0
        assert each["label"] in out and f"{each['ratio']:.2f}x" in out


def test_a_models_products_are_listed_once_with_their_counts():
    counts = {each["label"]: each["models"] for each in products_of("klein")}
    assert counts["1536x3072 -> 27648"] == {"klein": 4}
    assert counts["1x24 heads of 128, 1536 on 1536"] == {"klein": 5}


@pytest.mark.slow
@pytest.mark.parametrize("model", survey.ALL_MODELS)
def test_the_products_make_up_the_models_arithmetic(model):
    listed = sum(each["shape"]["flops"] * each["models"][model] for each in products_of(model))
    (part,) = PRESETS[model].parts
    assert listed == pytest.approx(workload.count_flops(model, part, PRESETS[model].shape), rel=0.01)


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize(
    "product",
    [
        Product("conv", (1, 16, 2, 8, 8), (32, 16, 1, 2, 2), 0, True, (1, 2, 2), (0, 0, 0)),
        Product("conv", (1, 32, 8, 8), (32, 16, 1, 1), 0, False, (1, 1), (0, 0), groups=2),
        Product("attention", (2, 4, 8, 16), (2, 2, 8, 16), 0, mask=(2, 1, 8, 8)),
    ],
)
def test_every_rival_computes_the_product(product, precision):
    layer, inputs = rivals.Layer(product, torch.float32), rivals.make_inputs(product, torch.float32)
    for make in rivals.of(product, precision).values():
        assert relative_error(make(layer, inputs)().numpy(), layer(*inputs).numpy()) < 3e-2


@pytest.mark.parametrize(("cold_bytes", "copies"), [(1000, 1), (2500, 3), (10**9, 5)])
def test_weights_rotate_through_the_cold_bytes_or_are_each_timed_once(cold_bytes, copies):
    layer = rivals.Layer(Product("linear", (1, 10), (100, 10), 0), torch.bfloat16)
    assert measure._copies(layer, cold_bytes, rounds=5) == copies
