"""The memory of one call against the length. Only Linux can tell.

Kernels keep their scratch between calls, so each call is made in a fresh fork of a process that has run none.
"""

import json
import math
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from stretto import attention
from stretto.base.errors import CommandError
from stretto.bench import memory
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown

_BACKENDS = ("flash", "sage", "sliding_tile", "video_sparse")
_HEAD_SIZE = 128
_FRAME = (32, 32)
_FRAMES, _QUICK_FRAMES = (4, 8, 16, 32), (1, 2)


def _call(name: str, grid: tuple[int, ...], operand: torch.Tensor) -> None:
    options = {"sliding_tile": {"grid": grid, "window": (1, 3, 3)}, "video_sparse": {"grid": grid}}
    attention.get_backend(name, "cpu")(operand, operand, operand, **options.get(name, {}))


def _added_bytes(name: str, frames: int, threads: int) -> int | None:
    torch.set_num_threads(threads)
    _call(name, (1, 8, 8), torch.randn(1, 1, 64, _HEAD_SIZE))  # maps the code
    grid = (frames, *_FRAME)
    operand = torch.randn(1, 1, math.prod(grid), _HEAD_SIZE)
    if not memory.reset_peak():
        return None
    before = memory.peak_bytes()
    _call(name, grid, operand)
    after = memory.peak_bytes()
    return None if before is None or after is None else after - before


def _in_a_fork(*arguments: Any) -> int | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_added_bytes, *arguments).result()


def measure(run: Run) -> dict[str, Any]:
    frames = _QUICK_FRAMES if run.quick else _FRAMES
    tokens = [each * math.prod(_FRAME) for each in frames]
    added: dict[str, list[int | None]] = {name: [None] * len(frames) for name in _BACKENDS}
    if sys.platform == "linux":
        command = [sys.executable, "-m", __name__, *map(str, (run.threads, *frames))]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise CommandError(f"its process ended with status {done.returncode}: {last_line}")
        added = json.loads(done.stdout)
    return {"head_size": _HEAD_SIZE, "tokens": tokens, "added_bytes": added}


def render(result: dict[str, Any]) -> str:
    tokens = result["tokens"]

    def line(name: str, sizes: list[int | None]) -> list[str]:
        cells = ["-" if each is None else f"{each / 1e6:,.1f} MB" for each in sizes]
        return [name, *cells, f"{sizes[-1] / sizes[-2]:.1f}x" if sizes[-1] and sizes[-2] else "-"]

    lines = [line(name, sizes) for name, sizes in result["added_bytes"].items()]
    lines.append(line("(the output alone)", [4 * each * result["head_size"] for each in tokens]))
    lines.append(line("(a matrix of scores)", [4 * each**2 for each in tokens]))
    table = markdown(["", *(f"{each:,} tokens" for each in tokens), "last doubling"], lines)
    return (
        f"Memory, for one head of size {result['head_size']} in fp32\n\n{table}\n\n"
        "The rise of the process's peak resident size in one call, output included. Linear growth is 2x."
    )


if __name__ == "__main__":
    _threads, *_frames = map(int, sys.argv[1:])
    print(json.dumps({name: [_in_a_fork(name, each, _threads) for each in _frames] for name in _BACKENDS}))
