import subprocess
import sys
import threading
from pathlib import Path

import pytest

import stretto
from stretto.platforms import PlatformError, builtin, selection

pytestmark = pytest.mark.usefixtures("machine", "torch_build")


def test_importing_loads_neither_torch_nor_the_core_nor_ray():
    code = """
import sys
import stretto
assert [name for name in sys.modules if name.startswith(("stretto._core", "torch", "ray", "numpy"))] == []
assert stretto.current_platform.devices[0].name == "Imitation 9000"
import stretto.ray
assert not {"torch", "ray", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_that_a_platform_tells_starts_the_driver_or_spoils_a_fork(machine):
    machine.nvidia(2)
    code = """
import os, stretto, torch, pretend

def refuse(*args):
    raise SystemExit("the driver was asked")

pretend.torch_build(cuda="13.0")
torch._C._cuda_getDeviceCount = torch._C._cuda_init = refuse
torch.cuda.is_available = torch.cuda.device_count = refuse
report = stretto.platforms.diagnose()
assert report["platform"]["assigned"] == ["cuda:0"] and stretto.current_platform.device_manager.is_available()
assert "libnvidia-ml" not in open("/proc/self/maps").read() and not torch.cuda.is_initialized()
if os.fork() == 0:
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    os._exit(stretto.current_platform.devices[0].ordinal + 40)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 41
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_the_platform_is_chosen_once_and_remembers_who_asked(monkeypatch):
    chosen = []

    def ask():
        chosen.append(stretto.current_platform)

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    monkeypatch.setenv("STRETTO_PLATFORM", "nonsense")
    assert chosen == [stretto.current_platform] * 4
    assert selection.current().resolved_by == f"{__file__}:{ask.__code__.co_firstlineno + 1} in ask"


@pytest.mark.parametrize(("build", "name"), [({"cuda": "13.0"}, "cuda"), ({"hip": "7.0"}, "rocm")])
def test_torchs_build_decides_between_two_vendors(machine, torch_build, build, name):
    machine.amd(1)
    machine.nvidia(1)
    torch_build(**build)
    assert stretto.current_platform.name == name


@pytest.mark.parametrize("value", ["cpu", " CPU "])
def test_forcing_a_platform_probes_no_other(machine, torch_build, monkeypatch, value):
    machine.jetson()
    torch_build(cuda="13.0")
    monkeypatch.setenv("STRETTO_PLATFORM", value)
    assert stretto.current_platform.name == "cpu"
    assert builtin.probe.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("STRETTO_PLATFORM", "gpu", "must be one of mps, rocm, dcu, cuda, npu, gcu, xpu, cpu; got 'gpu'"),
        ("STRETTO_PLATFORM", "npu", "is npu, which cannot be used: no /dev/davinci_manager"),
        ("STRETTO_PLATFORM", "rocm", "is rocm, which .* without HIP. To fix it: install torch's ROCm build"),
        *(
            ("STRETTO_PROBE_TIMEOUT", value, f"must be a number of seconds.*got '{value}'")
            for value in ("soon", "0", "-1", "5s", "nan", "1e9")
        ),
        ("STRETTO_SYSROOT", "/no/such\udcff", r"must be a folder; got '/no/such\?'"),
    ],
)
def test_a_malformed_variable_is_an_error(machine, monkeypatch, name, value, said):
    machine.amd(1)
    with monkeypatch.context() as changed, pytest.raises(PlatformError, match=f"{name} {said}"):
        changed.setenv(name, value)
        _ = stretto.current_platform
    assert stretto.current_platform.name == "cpu"


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hiding_all_devices_quietly_gives_the_cpu(machine, torch_build, monkeypatch, caplog, value):
    machine.amd(2)
    torch_build(hip="7.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", value)
    assert stretto.current_platform.name == "cpu"
    assert builtin.Rocm().status().obstacle == f"HIP_VISIBLE_DEVICES='{value}' hides all"
    assert not caplog.records


@pytest.mark.parametrize("value", ["all", "0,0", "2", "[0,1]", "'0'", "GPU-", "\udcff"])
def test_a_mask_that_hides_all_by_mistake_is_an_error(machine, torch_build, monkeypatch, value):
    machine.nvidia(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert selection.choose().name == "cpu"  # with a torch that could use none anyway
    torch_build(cuda="13.0")
    with pytest.raises(PlatformError, match=r"in CUDA_VISIBLE_DEVICES=.* a number from 0 to 1"):
        _ = stretto.current_platform


def test_a_mask_that_is_cut_short_is_a_warning(machine, torch_build, monkeypatch, caplog):
    machine.amd(2)
    torch_build(hip="7.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0, 1")
    assert len(stretto.current_platform.devices) == 1
    assert "' 1' does not name exactly one of the 2 devices, so the list ends there" in caplog.text
