"""The package in a Python that lacks what Windows lacks, and the threads that Windows and macOS use."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import stretto
from stretto import _core
from stretto.base import threads

LIKE_WINDOWS = """
import importlib, mmap, os, pkgutil, signal, socket, sys
import diffusers, peft, torch, transformers, uvicorn
from diffusers import StableDiffusionPipeline
from multiprocessing import resource_tracker

for module, names in {
    os: "fork register_at_fork sched_getaffinity sched_setaffinity getuid killpg chown O_NONBLOCK O_CLOEXEC",
    mmap: "MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE MADV_DONTNEED",
    signal: "SIGURG SIGKILL SIGHUP SIGALRM SIGUSR1 pthread_sigmask",
    socket: "AF_UNIX",
}.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(unix := dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
sys.modules["ray"] = None  # which has its own code for each system
sys.platform = "elsewhere"
resource_tracker._HAVE_SIGMASK = False  # which it noted on import

import stretto
from stretto.cli import main

for each in pkgutil.walk_packages(stretto.__path__, "stretto.", onerror=lambda name: None):
    try:
        if each.name not in ("stretto.__main__", "stretto._cuda"):
            importlib.import_module(each.name)
    except ModuleNotFoundError as error:
        assert error.name not in unix, each.name  # or else it is of an extra
assert main(["generate", "--model", sys.argv[1], "--prompt", "a fox", "--steps", "1", "-o", sys.argv[2]]) == 0
assert main(["bench", "ep"]) == 1
"""


def test_everything_imports_and_a_model_runs_without_what_only_unix_has(tmp_path):
    from stretto.loading import seeded

    seeded.build_pipeline("tiny").save_pretrained(tmp_path / "model")
    command = [sys.executable, "-c", LIKE_WINDOWS, tmp_path / "model", tmp_path / "fox.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs Linux" in done.stderr and (tmp_path / "fox.png").exists()


@pytest.fixture
def pytorchs_pool():
    count = torch.get_num_threads()
    threads.use_pytorchs_pool(True)
    yield
    threads.connect()
    torch.set_num_threads(count)


def test_the_linux_build_shares_openmp_and_the_portable_one_does_not():
    assert threads.shares_openmp() != _core.is_portable()


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or _core.usable_cores() < 2, reason="needs two cores"
)
def test_pytorchs_pool_shares_the_work_and_changes_no_bit(pytorchs_pool, no_grad):
    module, x = stretto.compile(nn.Linear(1024, 1024).eval()), torch.randn(2048, 1024)
    torch.set_num_threads(1)
    expected = module(x)
    torch.set_num_threads(2)
    assert torch.equal(module(x), expected)
    # A thread that is left out uses no processor time, however busy the machine is.
    own, everyone = time.thread_time(), time.process_time()
    for _ in range(5):
        module(x)
    assert time.thread_time() - own < 0.9 * (time.process_time() - everyone)
