"""What the ranks are to measure, and how they are started."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from stretto.base.errors import CommandError
from stretto.bench.ep import hosts

MOST_LOW_LATENCY_TOKENS = 128


class Job(NamedTuple):
    ranks: int
    tokens: tuple[int, ...]
    hidden: int
    experts: int
    topk: int
    threads: int  # of PyTorch, on each rank
    rounds: int
    across_hosts: bool = False


def lack_of_mpi() -> str | None:
    if not shutil.which("mpirun") or find_spec("mpi4py") is None:
        return "needs Open MPI's mpirun, and mpi4py"
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    return None if "Open MPI" in version or "OpenRTE" in version else "needs the mpirun of Open MPI"


def mpirun(ranks: int) -> list[str]:
    """On this machine alone, through Open MPI's shared memory."""
    settings = "--allow-run-as-root --oversubscribe --bind-to none --host localhost:{0} -n {0}"
    return [
        "mpirun",
        *settings.format(ranks).split(),
        *["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"],
    ]


def run(job: Job, pretend: hosts.Hosts | None = None) -> dict[str, Any]:
    # The peers' temporaries should not pay for fresh pages, so malloc keeps what is freed.
    environment = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), **os.environ}
    environment["GLOO_SOCKET_IFNAME"] = hosts.DATA if pretend else "lo"
    with tempfile.TemporaryDirectory(prefix="stretto-bench-") as folder, ExitStack() as stack:
        Path(folder, "job.json").write_text(json.dumps(job._asdict()))
        rank = [sys.executable, "-m", f"{__package__}.rank", folder]
        if pretend or lack_of_mpi():
            commands = [
                [*(pretend.command(each) if pretend else []), *rank, str(each)] for each in range(job.ranks)
            ]
        else:
            commands = [[*mpirun(job.ranks), *rank]]
        processes = []
        for command in commands:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.__stderr__
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        while (statuses := {process.poll() for process in processes}) != {0}:
            if failures := statuses - {0, None}:
                raise CommandError(f"a rank of the benchmark ended with status {failures.pop()}")
            time.sleep(0.1)
        return json.loads(Path(folder, "result.json").read_text())
