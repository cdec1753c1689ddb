"""`stretto bench cpu`: its measurements on a tiny model, and its verdicts and files on made-up ones."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from stretto.bench import schedule, turns
from stretto.bench.cpu import measure, page, targets
from stretto.bench.job import Job
from stretto.bench.presets import PRESETS, Shape
from stretto.bench.survey import MAIN_MODELS

ZEN3 = ["avx2"]
ZEN5 = [*ZEN3, "avx512", "avx512_vnni", "avx512_bf16"]
AMX = [*ZEN5, "amx"]
EMPTY_PAGE = f"# Speed\n\n{page.BEGIN}\n{page.END}\n\nMore text.\n"


@pytest.fixture
def compare(monkeypatch, workers_here):
    """Measures a narrow Wan as if on a kind of CPU. Its widest products are large enough to hand over."""
    preset = PRESETS["wan"]
    part = preset.parts["transformer"]
    narrow = replace(part, config=lambda _: part.config(1) | {"num_attention_heads": 2, "ffn_dim": 256})
    monkeypatch.setitem(PRESETS, "wan", replace(preset, parts={"transformer": narrow}))
    monkeypatch.setattr("stretto.bench.operations.LARGE_FLOPS", 1e7)
    monkeypatch.setattr(targets, "MANY_THREADS", 3)
    job = Job("wan", Shape(128, 64, 1, 1, 1), 1, "native", ("transformer",), "", dtype="bfloat16")
    return lambda kind: measure.compare(job, kind, rounds=2)


def test_with_amx_both_kinds_of_product_are_timed(compare):
    result = compare(targets.AMX)
    ours, theirs = (result["modes"][mode] for mode in (targets.OUR_PRODUCTS, targets.ONEDNN_PRODUCTS))
    assert list(result["modes"]) == list(targets.MODES)
    assert list(result["eager"]) == ["eager", "eager-channels-last"]
    assert (ours["native_share_of_arithmetic"], theirs["left_to_pytorch"]) == (1, [])
    assert theirs["native_share_of_arithmetic"] < 0.5
    assert ours["against_eager"] == turns.ratio(
        result["eager"][result["baseline"]]["seconds"], ours["seconds"]
    )
    assert 0 < ours["error"] < result["eager"]["eager"]["error"]
    assert {"linear", "attention_128"} <= set(ours["large"]) & set(theirs["large"])
    assert 0 < ours["serial_share_of_time"] < 1
    assert 0 < result["coarse_share_of_arithmetic"] < 1
    assert len(result["peaks_gops"]) == 2


def test_without_bf16_products_eager_runs_only_in_float32(compare):
    result = compare(targets.WITHOUT_BF16)
    assert list(result["modes"]) == [targets.DEFAULT, targets.INT8]
    assert list(result["eager"]) == ["eager-fp32", "eager-fp32-channels-last"]
    assert max(each["error"] for each in result["eager"].values()) < 1e-4


def test_turns_reverse_every_round():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    rounds = [turns.one_round(calls, index) for index in range(3)]
    assert "".join(order) == "abbaab"
    assert list(turns.by_rival(rounds)) == ["a", "b"]


def made_up(job, kind, ratio=3.0, share=0.95, error=5e-3, compile_seconds=0.3, on_onednn=2.0):
    large = {"seconds": 1.0, "arithmetic": "bf16", "share_of_peak": share, "executed_share_of_peak": share}
    mode = {
        "seconds": [1.0],
        "error": error,
        "against_eager": ratio,
        "compile_seconds": compile_seconds,
        "native_share_of_arithmetic": 1.0,
        "serial_share_of_time": 0.01,
        "left_to_pytorch": [],
        "large": {"linear": large, "attention_128": large},
    }
    eager = "eager-fp32" if kind == targets.WITHOUT_BF16 else "eager"
    return {
        "baseline": eager,
        "eager": {eager: {"seconds": [ratio], "error": 1e-2}},
        "modes": {
            name: mode | ({"seconds": [on_onednn]} if name == targets.ONEDNN_PRODUCTS else {})
            for name in targets.modes_of(kind, job.parts == ("transformer",))
        },
        "peaks_gops": [{"bf16": 800.0}],
        "coarse_share_of_arithmetic": 0.0,
    }


@pytest.fixture
def bench(command, monkeypatch):
    """Runs the command on a CPU of those features. `figures` has some models' departures, or None to fail."""

    def run(features, *argv, **figures):
        def worker(task, job, kind=None, rounds=None):
            if task == "machine":
                return {
                    "cpu": "Some | CPU",
                    "cpu_model": "family 1, model 2",
                    "features": features,
                    "threads": 2,
                }
            if figures.get(job.model, {}) is None:
                raise schedule.WorkerError("out of memory")
            return made_up(job, kind, **figures.get(job.model, {}))

        monkeypatch.setattr(schedule, "run_worker", worker)
        return command("bench", "cpu", *argv)

    return run


def test_a_cpu_that_meets_its_targets_is_told_so(bench):
    status, out, _ = bench(ZEN5)
    assert status == 0
    assert out.endswith("Every target is met by the models that ran.\n")


@pytest.mark.parametrize(
    ("features", "figures", "shortfalls"),
    [
        (ZEN5, {"ratio": 1.4}, ["default: a geometric mean of 1.40x; the target is 1.9x"]),
        (ZEN3, {"ratio": 1.4}, ["default, sdxl: 1.40x eager-fp32; the target is 1.5x"]),
        (
            AMX,
            {"ratio": 1.8, "share": 0.5},
            ["default: large linear layers at 50.0% of the bf16 peak; the target is 60%"],
        ),
        (ZEN5, {"error": 1.1e-2}, ["default, sdxl: an error of 1.10e-02; the bound is 1.00e-02"]),
        (ZEN3, {"error": 1.1e-2}, []),
        (
            ZEN5,
            {"compile_seconds": 3},
            ["default, sdxl: 3.0 s to record and plan; the target is about a second"],
        ),
    ],
)
def test_each_kind_of_cpu_has_its_own_targets(bench, features, figures, shortfalls):
    _, out, _ = bench(features, "--models", "sdxl", "--json", sdxl=figures)
    assert json.loads(out)["shortfalls"] == shortfalls


def test_the_means_are_of_the_main_models_and_int8_has_its_own_targets(bench):
    _, out, _ = bench(
        ZEN5, "--models", "klein,wan,ltx", klein={"ratio": 1.0, "share": 0.5}, wan={"ratio": 4.0}
    )
    assert "- int8: a geometric mean of 2.00x; the target is 2.5x" in out
    assert "- int8: large linear layers at 72.5% of the bf16 peak; the target is 80%" in out
    assert "- default: attention at head size 128 at 72.5%" in out
    assert "default: a geometric mean" not in out


def test_our_amx_products_are_ahead_only_if_no_model_is_slower(bench):
    assert "are ahead of oneDNN's on every model: 2.00x" in bench(AMX)[1]
    behind = bench(AMX, sana={"on_onednn": 0.9})[1]
    assert "are not ahead" in behind and "sana 0.90x" in behind
    assert "oneDNN" not in bench(ZEN5)[1]


def test_an_update_replaces_its_own_rows_in_place_and_keeps_the_rest(bench):
    (path := Path("speed.md")).write_text(EMPTY_PAGE)
    bench(ZEN5, "--update", path)
    bench(ZEN3, "--update", path, "--isa", "avx2")
    before = path.read_text()
    bench(ZEN5, "--update", path)
    assert path.read_text() == before
    bench(ZEN5, "--update", path, klein={"ratio": 2.0})
    start, rows, end = page.split(path)
    assert f"{start}\n{end}" == EMPTY_PAGE
    assert [row.split(" | ")[:5] for row in rows] == [
        [f"| Some \\| CPU (family 1, model 2), {kind}", mode, rival, "2", klein]
        for kind, rival, klein in (
            ("AVX-512 BF16", "eager bf16", "2.00x"),
            ("without bf16 products, limited to avx2", "eager fp32", "3.00x"),
        )
        for mode in ("default", "int8")
    ]


@pytest.mark.parametrize(
    ("text", "argv", "said"),
    [
        (None, (), "a file that exists"),
        ("# Speed\n", (), page.BEGIN),
        (f"{page.END}\n{page.BEGIN}\n", (), page.BEGIN),
        (f"{page.BEGIN}\nProse.\n{page.END}\n", (), "at most a table"),
        (EMPTY_PAGE, ("--quick",), "no --quick"),
        (EMPTY_PAGE, ("--models", "klein"), "needs klein, z-image"),
        (EMPTY_PAGE, ("--json", "speed.md"), "different files"),
    ],
)
def test_an_update_that_cannot_be_made_is_refused_before_the_wait(bench, text, argv, said):
    if text:
        Path("speed.md").write_text(text)
    status, out, err = bench(ZEN5, "--update", "speed.md", *argv)
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    assert said in line


def test_a_model_that_fails_loses_no_other_and_leaves_the_page(bench):
    (path := Path("speed.md")).write_text(EMPTY_PAGE)
    status, out, _ = bench(ZEN5, "--update", path, wan=None)
    assert status == 1
    assert "- wan failed: out of memory" in out and "| dc-ae " in out
    assert path.read_text() == EMPTY_PAGE


def test_the_chart_has_a_bar_for_each_model_and_mode(bench):
    pytest.importorskip("matplotlib")
    bench(ZEN5, "--chart", "cpu.svg", sdxl={"ratio": 1.5}, klein={"ratio": 2.2})
    texts = [element.text for element in ElementTree.parse("cpu.svg").iterfind(".//{*}text")]
    assert set(MAIN_MODELS) <= set(texts)
    assert (texts.count("1.5x"), texts.count("2.2x")) == (1, 2)


@pytest.mark.slow
def test_a_quick_run_starts_real_processes_under_a_limit(command):
    argv = ("--models", "tiny", "--quick", "--rounds", 1, "--threads", 1, "--isa", "avx2", "--json")
    status, out, err = command("bench", "cpu", *argv)
    if "needs a CPU with" in err:
        pytest.skip("needs AVX2")
    document = json.loads(out)
    assert (status, document["kind"], document["machine"]["features"]) == (0, targets.WITHOUT_BF16, ["avx2"])
    assert document["models"]["tiny"]["baseline"].startswith("eager-fp32")
