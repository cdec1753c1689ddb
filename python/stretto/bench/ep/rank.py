"""One rank of the benchmark: `python -m stretto.bench.ep.rank FOLDER [RANK]`; without RANK, under MPI."""

import ctypes
import json
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.bench.ep import hosts, peers
from stretto.bench.ep.job import MOST_LOW_LATENCY_TOKENS, Job
from stretto.bench.machine import describe
from stretto.ep import Buffer

Calls = dict[str, Callable[[], Any]]
_TURN_SECONDS = 0.04
_BLOCK = 1 << 20


def _batch(job: Job, tokens: int) -> peers.Batch:
    weights, topk_idx = torch.rand(tokens, job.experts).topk(job.topk)
    return peers.Batch(torch.randn(tokens, job.hidden).bfloat16(), topk_idx, weights, job.experts)


def _throughput(buffer: Buffer, batch: peers.Batch) -> Tensor:
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.topk_idx, batch.experts)
    rows, _, _, _, handle, _ = buffer.dispatch(
        batch.x, None, per_rank, per_host, in_rank, per_expert, batch.topk_idx, batch.topk_weights
    )
    return buffer.combine(rows, handle)[0]


def _low_latency(buffer: Buffer, batch: peers.Batch) -> Calls:
    x, topk_idx, topk_weights, experts = batch
    tokens = len(x)

    def plain() -> Tensor:
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, topk_idx, tokens, experts, use_fp8=False)
        return buffer.low_latency_combine(rows, topk_idx, topk_weights, handle)[0]

    def tuned() -> None:
        handle = buffer.low_latency_dispatch(x, topk_idx, tokens, experts)[2]
        rows = buffer.get_next_low_latency_combine_buffer(handle)
        buffer.low_latency_combine(rows, topk_idx, topk_weights, handle, zero_copy=True)

    return {"stretto": plain, "stretto_fp8_zero_copy": tuned}


def _memcpy(size: int) -> Callable[[], None]:
    source, target = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)

    def run() -> None:
        for _ in ("dispatch", "combine"):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), size)

    return run


def _link(size: int) -> Callable[[], None]:
    """Sends that many bytes each way at once over plain TCP, from and to one block that stays in cache."""
    with socket.create_server((hosts.address(dist.get_rank()), 0)) as server:
        where = [server.getsockname()]
        dist.broadcast_object_list(where)
        connection = socket.create_connection(where[0]) if dist.get_rank() else server.accept()[0]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outgoing, incoming = memoryview(bytes(_BLOCK)), bytearray(_BLOCK)

    def send() -> None:
        for start in range(0, size, _BLOCK):
            connection.sendall(outgoing[: size - start])

    def run() -> None:
        sender = threading.Thread(target=send)
        sender.start()
        left = size
        while left:
            if not (count := connection.recv_into(incoming, min(left, _BLOCK))):
                raise ConnectionError("the other rank has gone")
            left -= count
        sender.join()

    return run


def _timed(call: Callable[[], Any], repeats: int) -> float:
    """Of the slowest rank. The first call lines the ranks up, and warms what the rivals have cooled."""
    call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _medians(calls: Calls, rounds: int) -> dict[str, float]:
    repeats = {name: max(1, int(_TURN_SECONDS / _timed(call, 1))) for name, call in calls.items()}
    turns = [{name: _timed(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def _measure(job: Job, tokens: int, buffer: Buffer, transports: dict[str, peers.AllToAll]) -> dict[str, Any]:
    batch, low_latency = _batch(job, tokens), tokens <= MOST_LOW_LATENCY_TOKENS and not job.across_hosts
    calls: Calls = {"stretto": lambda: _throughput(buffer, batch)}
    if low_latency:
        calls = _low_latency(buffer, batch)
    ours = calls["stretto"]()
    for name, all_to_all in transports.items():
        peer = peers.Peer(all_to_all, batch, low_latency)
        torch.testing.assert_close(peer.run(), ours, rtol=0.02, atol=1e-6)  # it rounds the weights
        calls |= {name: peer.run} if job.across_hosts else {name: peer.run, f"{name}_bare": peer.run_bare}
    counts = buffer.get_dispatch_layout(batch.topk_idx, job.experts)[0]
    rows = counts.sum() - (counts[buffer.rank] if job.across_hosts else 0)
    dist.all_reduce(rows)
    size = int(rows) * job.hidden * 2 // job.ranks  # a rank receives it in a dispatch, and in a combine
    if job.across_hosts:
        calls["link"] = _link(2 * size)
    elif not low_latency:
        calls["memcpy"] = _memcpy(size)
    result = {"tokens": tokens, "mode": "low latency" if low_latency else "throughput"}
    return result | {"seconds": _medians(calls, job.rounds)} | ({} if low_latency else {"bytes": 2 * size})


def main(folder: str, rank: str | None = None) -> None:
    job = Job(**json.loads(Path(folder, "job.json").read_text()))
    transports: dict[str, peers.AllToAll] = {"gloo": peers.gloo}
    versions = {"torch": str(torch.__version__)}
    if rank is None:
        from mpi4py import MPI

        transports["mpi"], rank = peers.mpi(MPI.COMM_WORLD), str(MPI.COMM_WORLD.Get_rank())
        versions["mpi"] = MPI.Get_library_version().split(",")[0]
    torch.set_num_threads(job.threads)
    torch.manual_seed(int(rank))
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), job.ranks, int(rank))
    buffer = Buffer(dist.group.WORLD, transport="native", timeout=120)
    with torch.inference_mode():
        results = [_measure(job, tokens, buffer, transports) for tokens in job.tokens]
    if buffer.rank == 0:
        document = {"machine": describe(1), "packages": versions, "results": results}
        Path(folder, "result.json").write_text(json.dumps(document))
    buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
