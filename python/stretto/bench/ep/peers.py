"""Dispatch and combine over a plain all-to-all, as fast as PyTorch's operators allow.

They send what Stretto sends, and give the same results. Large buffers are allocated once, the rows of all
experts are summed in one fused pass, and the counts of the combine are not exchanged again.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

# (to, from, rows to each rank, rows from each rank)
AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], None]


class Batch(NamedTuple):
    x: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    experts: int


def gloo(to: Tensor, source: Tensor, sent: list[int], received: list[int]) -> None:
    dist.all_to_all_single(to, source, received, sent)


def mpi(comm: Any) -> AllToAll:
    from mpi4py import MPI

    def spec(tensor: Tensor, rows: list[int]) -> list[Any]:
        counts = [each * tensor.stride(0) * tensor.itemsize for each in rows]
        starts = [0, *itertools.accumulate(counts[:-1])]
        return [MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), (counts, starts), MPI.BYTE]

    return lambda to, source, sent, received: comm.Alltoallv(spec(source, sent), spec(to, received))


class Peer:
    def __init__(self, all_to_all: AllToAll, batch: Batch, low_latency: bool) -> None:
        self._all_to_all, self._batch = all_to_all, batch
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._local = batch.experts // self._ranks
        (tokens, hidden), topk = batch.x.shape, batch.topk_idx.shape[1]
        self._capacity = self._ranks * tokens
        most = self._capacity * (topk if low_latency else 1)
        self._outgoing, self._incoming = (batch.x.new_empty(most, hidden) for _ in range(2))
        self._by_expert = batch.x.new_empty(self._local * self._capacity * low_latency, hidden)
        self._ones = [1] * self._ranks
        self._transfers: list[tuple[Tensor, Tensor, list[int], list[int]]] = []
        self.run = self._low_latency if low_latency else self._throughput

    def _move(self, to: Tensor, source: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._transfers.append((to[: sum(received)], source, sent, received))
        self._all_to_all(*self._transfers[-1])
        return self._transfers[-1][0]

    def run_bare(self) -> None:
        """Only the two all-to-alls that carried rows in the last run."""
        for transfer in self._transfers:
            self._all_to_all(*transfer)

    def _dispatch(self, with_weights: bool) -> tuple[Tensor, Tensor, Tensor, list[int], list[int]]:
        """The rows, their local experts, is_token_in_rank, and the rows sent and received."""
        x, topk_idx, topk_weights, _ = self._batch
        in_rank = torch.zeros(len(x), self._ranks, dtype=torch.bool).scatter_(
            1, topk_idx // self._local, True
        )
        tokens, counts = in_rank.T.nonzero()[:, 1], in_rank.sum(0)
        theirs = torch.empty_like(counts)
        self._all_to_all(theirs, counts, self._ones, self._ones)
        sent, received = counts.tolist(), theirs.tolist()
        table = (
            torch.cat([topk_idx.int(), topk_weights.view(torch.int32)], 1) if with_weights else topk_idx
        )[tokens]
        arrived = table.new_empty(sum(received), table.shape[1])
        self._all_to_all(arrived, table, sent, received)
        self._transfers.clear()
        packed = torch.index_select(x, 0, tokens, out=self._outgoing[: len(tokens)])
        rows = self._move(self._incoming, packed, sent, received)
        return rows, arrived[:, : topk_idx.shape[1]] - self._rank * self._local, in_rank, sent, received

    def _throughput(self) -> Tensor:
        rows, _, in_rank, sent, received = self._dispatch(with_weights=True)
        back = self._move(self._outgoing, rows, received, sent)
        places = (in_rank.T.flatten().cumsum(0) - 1).view(self._ranks, -1).T[in_rank]
        copies = in_rank.sum(1)
        return embedding_bag(places, back, copies.cumsum(0) - copies, mode="sum")

    def _low_latency(self) -> Tensor:
        _, topk_idx, topk_weights, experts = self._batch
        rows, local, _, _, received = self._dispatch(with_weights=False)
        chosen = torch.zeros(len(rows), self._local + 2, dtype=torch.bool)
        chosen = chosen.scatter_(1, local.clamp(-1, self._local) + 1, True)[:, 1:-1]
        row, expert = chosen.nonzero().T
        places = expert * self._capacity + chosen.cumsum(0)[row, expert] - 1
        spread = torch.index_select(rows, 0, row, out=self._outgoing[: len(row)])
        self._by_expert.index_copy_(0, places, spread)

        packed = torch.index_select(self._by_expert, 0, places, out=spread)
        sent = [int(each.sum()) for each in chosen.split(received)]
        owners = topk_idx // self._local
        order = (
            (owners * len(topk_idx) + torch.arange(len(topk_idx))[:, None]) * experts + topk_idx
        ).flatten()
        expected = torch.bincount(owners.flatten(), minlength=self._ranks).tolist()
        back = self._move(self._incoming, packed, sent, expected)
        where = order.argsort().argsort().view_as(topk_idx)
        return embedding_bag(where, back, mode="sum", per_sample_weights=topk_weights.to(back.dtype))
