"""From samples to the document, the table and the chart."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from stretto.bench import operations, peaks, rows, table
from stretto.bench.job import Job
from stretto.bench.presets import Shape
from stretto.bench.schedule import Samples
from stretto.bench.summary import summarise

PEAKS = {"float32": 100.0, "bf16": 200.0, "int8": 400.0}
JOB = Job("tiny", Shape(64, 64), 2, "native", ("unet",), "")
MARKUP = "<b>$x^$</b> | \x1b[2J\nend"


def operation(name, calls, seconds, flops, executed_flops, native=True, detail=""):
    return {
        "name": name,
        "detail": detail,
        "native": native,
        "calls": calls,
        "seconds": seconds,
        "flops": flops,
        "executed_flops": executed_flops,
    }


def samples(name, *seconds, error=1e-6, exports=(), arithmetic="float32"):
    row = rows.ROW_NAMED[name]
    operations = [operation("conv", 2, 1.0, 200e9, 50e9), operation("conv", 10, 2.0, 2e9, 2e9, native=False)]
    details = {"compile_seconds": 0.5, "native_fraction": 0.9999, "operations": operations}
    sample = {"first_seconds": 20.0, "first_is_cached": False, "peak_bytes": 4e9, "error": error}
    sample |= {"arithmetic": {arithmetic: 1.0}, "peaks_gops": PEAKS}
    sample["details"] = details if row.engine == "stretto" else None
    return Samples(row, {"unet": list(exports)}, [{"unet": sample | {"seconds": [s]}} for s in seconds])


@pytest.fixture
def document():
    failed = samples("onnxruntime", 0.1)
    failed.failure = MARKUP
    results = [
        samples("eager", 12.0, 90.0, 11.0),
        samples("openvino", 6.0, exports=[{"seconds": 30.0, "is_cached": True}]),
        samples("openvino-bf16", 3.0, error=2e-2, arithmetic="bf16"),
        failed,
        samples("stretto", 4.0),
        samples("stretto-int8", 1.0),
    ]
    machine = {"cpu": MARKUP, "isa": "avx2", "fma_peak_gflops": 100.0}
    return summarise(JOB, machine, {"unet": 200e9}, results)


def step(document, name):
    return next(row for row in document["rows"] if row["name"] == name)["parts"]["unet"]


def test_stretto_is_set_against_the_fastest_working_peer_of_no_greater_error_class(document):
    exact, int8 = step(document, "stretto"), step(document, "stretto-int8")
    assert (exact["against_eager"], exact["best_peer"], exact["against_best_peer"]) == (3.0, "openvino", 1.5)
    assert (int8["best_peer"], int8["against_best_peer"]) == ("openvino-bf16", 3.0)


def test_shares_of_peak_count_large_operations_both_ways(document):
    result = step(document, "stretto")
    assert result["share_of_peak"] == 0.5
    assert result["details"]["large"] == {
        "conv": {"seconds": 1.0, "arithmetic": "float32", "share_of_peak": 2.0, "executed_share_of_peak": 0.5}
    }


def test_a_row_is_set_against_the_peak_of_its_own_arithmetic(document):
    result = step(document, "openvino-bf16")
    assert (result["share_of_peak"], result["share_of_own_peak"]) == pytest.approx((2 / 3, 1 / 3))
    assert "33% bf16" in table.render(document)


@pytest.mark.parametrize(
    ("name", "detail", "kind", "flops"),
    [
        ("linear", "[8,8] -> 8 +gelu", "linear", {"float32": 4e9}),
        ("linear", "[8,8] -> 8 in amx int8 +gelu", "linear", {"int8": 4e9}),
        ("conv", "3x3 8 -> [1,8,8,8] winograd F(4) in int16", "conv", {"int16": 4e9}),
        (
            "attention",
            "[1,8,8,8] over 8 keys in amx int8 and amx bf16",
            "attention",
            {"int8": 2e9, "bf16": 2e9},
        ),
        ("aten.linear.default", "bfloat16[8,8]", "linear", {"bf16": 4e9}),
        ("aten.scaled_dot_product_attention.default", "bfloat16[1,8,8,8]", "attention", {"bf16": 4e9}),
    ],
)
def test_an_operation_tells_its_kind_and_its_arithmetic(name, detail, kind, flops):
    called = [operation(name, 1, 1.0, 4e9, 4e9, not name.startswith("aten"), detail)]
    assert [each for each in operations.KINDS if operations.large(called, each)] == [kind]
    assert operations.flops_by_arithmetic(called) == flops


def test_an_arithmetic_that_the_cpu_lacks_counts_against_the_one_that_does_its_work(monkeypatch):
    monkeypatch.setattr(
        "stretto._core.measure_peak", lambda name, _: {"float32": 1.0, "int16": 2.0}.get(name, 0)
    )
    rates = peaks.measure(["int8", "bf16"], 1)
    assert peaks.least_seconds({"int8": 2e9, "bf16": 3e9}, rates) == 4


def test_a_half_models_exact_class_is_its_own_precision():
    results = [
        samples("eager", 4.0, error=2e-2),
        samples("eager-fp32", 3.0),
        samples("openvino", 5.0, error=3e-2),
        samples("torchao-int8", 2.0, error=4e-2),
        samples("stretto", 1.0, error=1.9e-2),
        samples("stretto-int8-frozen", 0.5, error=4e-2),
    ]
    machine = {"cpu": "", "isa": "avx2", "fma_peak_gflops": 100.0}
    document = summarise(replace(JOB, dtype="bfloat16"), machine, {"unet": 200e9}, results)
    assert step(document, "stretto")["best_peer"] == "eager-fp32"
    assert step(document, "stretto-int8-frozen")["best_peer"] == "torchao-int8"
    text = table.render(document)
    assert "loaded as bfloat16" in text
    assert [line for line in text.splitlines() if "errs" in line] == [
        "openvino errs more than the bound of its class, 2.0e-02."
    ]


def test_a_document_without_the_peaks_of_each_arithmetic_renders(document):
    def without_them(fields):
        added = ("arithmetic", "peaks_gops", "share_of_own_peak", "dtype")
        return {name: value for name, value in fields.items() if name not in added}

    text = table.render(json.loads(json.dumps(document), object_hook=without_them))
    assert "67% float32" in text and "50% (200%) float32" in text


def test_native_time_is_a_share_of_the_whole_call_and_shares_are_not_rounded_up(document):
    assert step(document, "stretto")["native_share_of_time"] == 0.25
    assert step(document, "eager")["native_share_of_time"] is None
    line = next(line for line in table.render(document).splitlines() if "stretto step" in line)
    assert [cell.strip() for cell in line.split("|")][3:5] == ["99.9%", "25.0%"]


def test_the_table_marks_cached_times_failures_and_large_errors(document):
    text = table.render(document)
    assert "*50.0 s" in text
    assert "onnxruntime failed, and does not count as beaten: <b>$x^$</b> | ?[2J end" in text
    assert "openvino-bf16 errs more than the bound" in text
    assert "\x1b" not in text


def test_a_cell_cannot_break_its_table():
    assert table.markdown(["name", "n"], [["a|b\nc", "1"]]).splitlines()[2].startswith("| a\\|b c ")


def test_the_chart_keeps_text_as_text(document):
    pytest.importorskip("matplotlib")
    from stretto.bench import chart

    chart.write(document, Path("chart.svg"))
    texts = [element.text for element in ElementTree.parse("chart.svg").iterfind(".//{*}text")]
    assert {"stretto-int8", "failed", "4.00 s, 3.0x, error 1e-06"} <= set(texts)
    assert any("<b>$x^$</b>" in text for text in texts)


def test_peers_run_every_mode_that_stretto_has_to_beat():
    chosen = rows.select(["openvino"], ["fast"])
    assert [row.name for row in chosen] == [
        "openvino",
        "openvino-bf16",
        "stretto-fast",
        "stretto-fast-frozen",
    ]
