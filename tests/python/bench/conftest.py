import functools
import json

import pytest
import torch

from commands import command, tiny_folder, work_offline_in_a_scratch_folder  # noqa: F401
from stretto import _core
from stretto.bench import memory, schedule, worker

_measured_once = functools.cache(_core.measure_peak)


@pytest.fixture
def workers_here(monkeypatch):
    """Runs the workers' tasks in this process, with one timed call and each peak measured once."""

    def run_worker(task, job, **arguments):
        return json.loads(json.dumps(worker.find_task(task)(job, **json.loads(json.dumps(arguments)))))

    monkeypatch.setattr(schedule, "run_worker", run_worker)
    monkeypatch.setattr(worker, "_ROUND_CALLS", 1)
    monkeypatch.setattr(memory, "keep_freed", lambda: None)  # it would outlast the test
    monkeypatch.setattr(_core, "measure_peak", _measured_once)
    monkeypatch.setattr(_core, "measure_fma_peak", functools.partial(_measured_once, "float32"))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def bench_here(command, workers_here):  # noqa: F811
    """Gives the standard output of a `stretto bench` that succeeds."""

    def run(*argv):
        status, out, err = command("bench", *argv, "--threads", 1)
        assert status == 0, out + err
        return out

    return run
