"""The CUDA module as it is built, on a machine that may have no driver."""

import os
import re
import shutil
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from stretto.runtime.cuda import library

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
built = pytest.mark.skipif(
    find_spec("stretto._cuda") is None and os.environ.get("WITH_CUDA") != "1", reason="built without CUDA"
)


@built
def test_it_is_loaded_only_on_demand():
    code = "import sys, torch, stretto; stretto.compile(torch.nn.ReLU().eval())(torch.ones(3))"
    code += "; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "stretto._core" in modules and "stretto._cuda" not in modules


@built
@pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(), reason="needs CUDA's libraries and no GPU"
)
def test_without_a_driver_it_loads_and_says_why_it_cannot_run():
    from stretto import _cuda

    with pytest.raises(RuntimeError, match=r"cudaGetDevice: .*(driver|device)"):
        _cuda.Context(0)


@built
@pytest.mark.skipif("TORCH_CUDA_ARCH_LIST" in os.environ, reason="not the default architectures")
def test_it_holds_machine_code_for_ampere_and_hopper():
    data = Path(find_spec("stretto._cuda").origin).read_bytes()
    # Each entry of a fat binary gives its kind (1 for PTX, 2 for machine code), sizes and architecture.
    entries = set()
    for match in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        at, end = match.start() + 16, match.start() + 16 + struct.unpack_from("<Q", data, match.end())[0]
        while at < end:
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", data, at)
            entries.add((kind, architecture))
            at += header + size
    assert entries == {(2, 80), (2, 90), (1, 90)}


@pytest.mark.parametrize(
    ("hip", "capability", "reason"),
    [
        ("6.4", (9, 4), "no kernels for ROCm and DCU"),
        pytest.param(None, (7, 5), "need compute capability 8.0; got 7.5", marks=built),
    ],
)
def test_other_gpus_are_told_apart(monkeypatch, hip, capability, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert reason in library.load(torch.device("cuda", 0))


def run_cmake(tmp_path, script, **variables):
    (tmp_path / "script.cmake").write_text(f"cmake_minimum_required(VERSION 3.21)\n{script}")
    command = [CMAKE, "-P", tmp_path / "script.cmake"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    return " ".join(result.stderr.split())


@pytest.mark.skipif(CMAKE is None, reason="needs CMake")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("7.5;8.0 8.6+PTX", "[80-real;86]"),
        ("Turing Hopper 9.0a 12.0", "[90;90a-real;120-real]"),
        ("sm_80", "such as 8.6, 9.0+PTX or Hopper; got 'sm_80'"),
        ("7.0", "must hold 8.0 or later"),
    ],
)
def test_the_list_of_architectures_is_read_as_pytorch_writes_it(tmp_path, given, expected):
    script = """
        include(cmake/cuda_architectures.cmake)
        stretto_cuda_architectures("$ENV{LIST}" out)
        message("[${out}]")
    """
    assert expected in run_cmake(tmp_path, script, LIST=given)


@pytest.mark.skipif(CMAKE is None, reason="needs CMake")
@pytest.mark.parametrize(
    ("value", "expected"), [("0", "left out"), ("yes", "WITH_CUDA must be 0 or 1; got 'yes'")]
)
def test_with_cuda_is_0_or_1(tmp_path, value, expected):
    script = """
        set(STRETTO_CUDA ON)
        include(cmake/cuda.cmake)
        if(NOT DEFINED CUDAToolkit_FOUND)
          message("left out")
        endif()
    """
    assert expected in run_cmake(tmp_path, script, WITH_CUDA=value)
