"""The benchmark's real processes, on the tiny model."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from stretto import _core
from stretto.base.errors import UsageError
from stretto.bench import isa, machine, rows, schedule
from stretto.bench.cache import installed_version
from stretto.bench.job import Job
from stretto.bench.presets import Shape

JOB = Job("tiny", Shape(64, 64), 1, "native", ("unet",), "cache")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def test_a_run_prints_its_table_and_writes_its_document(command, cache):
    argv = ("--rows", "eager,stretto", "--rounds", 1, "--threads", 1, "--cache", cache, "--json", "out.json")
    status, out, err = command("bench", "tiny", *argv)
    assert status == 0, err
    document = json.loads(Path("out.json").read_text())
    assert (document["version"], document["threads"]) == (1, 1)
    eager, ours = (row["parts"] for row in document["rows"])
    for part in ("unet", "vae"):
        assert eager[part]["error"] == 0
        assert 0 < ours[part]["error"] < 1e-4
        assert ours[part]["against_eager"] == eager[part]["seconds"] / ours[part]["seconds"]
        assert f"{ours[part]['against_eager']:.2f}x" in out
        assert ours[part]["native_share_of_arithmetic"] == 1
        assert 0 < ours[part]["native_share_of_time"] < 1
        for result in (eager[part], ours[part]):
            (peaks,) = result["peaks_gops"]
            achieved = document["flops"][part] / result["seconds"] / 1e9
            assert result["share_of_own_peak"] == pytest.approx(achieved / peaks["float32"])
        operations = ours[part]["details"]["operations"]
        assert sum(op["flops"] for op in operations) == pytest.approx(document["flops"][part], rel=0.1)


def test_rounds_alternate_and_a_failed_row_is_not_run_again(monkeypatch):
    started = []

    def worker(task, job):
        started.append(job.row_name)
        if job.row_name == "inductor":
            raise schedule.WorkerError("no compiler")
        return {"unet": {"seconds": [1.0]}}

    monkeypatch.setattr(schedule, "run_worker", worker)
    results = schedule.run_rows(JOB, [rows.ROW_NAMED[name] for name in ("eager", "inductor", "stretto")], 3)
    assert started == ["eager", "inductor", "stretto", "stretto", "eager", "eager", "stretto"]
    assert [samples.failure for samples in results] == [None, "no compiler", None]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "raise ModuleNotFoundError(name='openvino')",
            r"openvino is not installed; pip install 'stretto\[bench\]'",
        ),
        ("raise RuntimeError('no such\\ndevice')", "RuntimeError: no such device"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_broken_peer_gives_its_error(monkeypatch, tmp_path, source, message):
    Path("openvino.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(schedule.WorkerError, match=message):
        schedule.run_worker("export", replace(JOB, row_name="openvino"))


def test_a_half_model_errs_against_float32_on_the_same_rounded_weights(bench_here):
    argv = ("--dtype", "bfloat16", "--parts", "unet", "--precision", "exact,int8", "--rounds", 1, "--json")
    document = json.loads(bench_here("tiny", *argv))
    results = {row["name"]: row["parts"]["unet"] for row in document["rows"]}
    assert document["dtype"] == "bfloat16"
    assert (
        " ".join(results) == "eager eager-channels-last eager-fp32 stretto stretto-int8 stretto-int8-frozen"
    )
    assert results["eager-fp32"]["error"] < 1e-4 < results["stretto"]["error"] < results["eager"]["error"]
    assert results["eager-fp32"]["arithmetic"] == "float32"
    assert results["eager"]["arithmetic"] == ("bf16" if _core.measure_peak("bf16", 1) else "float32")


@pytest.mark.parametrize(
    ("argv", "dtype"),
    [
        ("wan", "float32"),
        ("klein", "bfloat16"),
        ("wan --dtype float16", "float16"),
        ("wan --device cuda", "float16"),
    ],
)
def test_the_preset_and_the_device_decide_the_dtype(command, monkeypatch, argv, dtype):
    def name_dtype(task, job):
        raise schedule.WorkerError(job.dtype)

    monkeypatch.setattr(schedule, "run_worker", name_dtype)
    assert command("bench", *argv.split())[2] == f"stretto bench: error: {dtype}\n"


def test_a_row_that_would_repeat_another_is_refused(command):
    status, _, err = command("bench", "klein", "--rows", "eager,eager-bf16")
    assert status == 2
    assert "loaded as bfloat16" in err and "'eager-bf16'" in err


@pytest.mark.parametrize(
    ("limit", "seen"),
    [
        ("avx2", "AVX2 avx2 avx2"),
        pytest.param("avx2-vnni", "AVX2 avx2 avx_vnni", marks=pytest.mark.slow),
        pytest.param("avx512-vnni", "AVX512 avx512 avx512_vnni", marks=pytest.mark.slow),
    ],
)
def test_a_limit_reaches_pytorch_and_stretto(limit, seen):
    if isa.LIMITS[limit].needs not in _core.cpu_features():
        pytest.skip(f"needs {limit}")
    probe = (
        "import torch; from stretto import _core; "
        "print(torch.backends.cpu.get_cpu_capability(), _core.isa(), _core.cpu_features()[-1])"
    )
    environment = replace(JOB, isa=limit).environment()
    assert subprocess.check_output([sys.executable, "-c", probe], env=environment, text=True).strip() == seen


def test_a_limit_beyond_the_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(_core, "cpu_features", lambda: ["avx2"])
    with pytest.raises(UsageError, match="needs a CPU with avx512_vnni; got 'avx512-vnni'"):
        machine.require("avx512-vnni")


@pytest.mark.slow
@pytest.mark.parametrize("peer", rows.PEERS)
def test_every_mode_of_a_peer_computes_the_model(command, cache, monkeypatch, peer):
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "ATEN")  # other candidates take minutes
    for package in rows.PACKAGES[peer]:
        if installed_version(package) is None:
            pytest.skip(f"needs {package}")
    names = ",".join(row.name for row in rows.ROWS if row.engine == peer and row.suits("float32"))
    _, out, _ = command("bench", "tiny", "--rows", names, "--rounds", 1, "--cache", cache, "--json")
    for row in json.loads(out)["rows"]:
        assert row["failure"] is None
        for result in row["parts"].values():
            assert result["error"] < {"exact": 1e-4, "fast": 5e-2, "int8": 0.3}[row["precision"]]
