"""Moves rows between the GPUs of one host, each copying straight from the others' memory.

A rank puts its rows in its IPC buffer, and waits for its GPU, before it posts its header for a handshake. So
the others may copy as soon as they have the headers. The buffer's two halves take turns, and a rank also
waits for its own copies before it posts any header. So a half is free again after one later handshake.

A header also offers the rank's IPC buffer, and says whose it has opened. Rows for which that does not hold on
both sides, as in the first call, or that do not fit, go through the process group, as those between hosts do.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.base import devices
from stretto.base.calls import capsule
from stretto.base.log import logger
from stretto.ep.collectives.transfers import Rows, Transfer, as_bytes
from stretto.ep.group import Group
from stretto.runtime.cuda import library

LEAST_BYTES = 64 << 20
_SIGNATURE_BYTES = 16  # random; reading them back proves that copies from an IPC buffer work
_ALIGNMENT = 256

Headers = dict[int, dict[str, Any]]


class _IpcBuffer:
    """CUDA forbids freeing it while another process has it open, which none can rule out. So it is reused."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.memory, self.size = library.module(device).PeerMemory(size), size
        signature = os.urandom(_SIGNATURE_BYTES)
        self.memory.write(
            0, capsule(torch.tensor([*signature], dtype=torch.uint8, device=device)), library.stream(device)
        )
        devices.synchronize(device)  # a peer reads the signature as soon as it has the offer
        self.offer = [self.memory.handle.hex(), size, signature.hex()]


# Before a new `Buffer` reuses one of these, it waits for older copies and has a handshake with all ranks.
_idle: dict[tuple[torch.device, tuple[int, ...]], list[_IpcBuffer]] = defaultdict(list)
_live: "weakref.WeakSet[Peers]" = weakref.WeakSet()


class Peers:
    def __init__(self, group: Group, device: torch.device, size: int) -> None:
        """Raises RuntimeError if the GPU cannot share memory."""
        self.device = device
        self._rank = group.rank
        self._neighbours = {r for r, host in enumerate(group.hosts) if host == group.hosts[group.rank]} - {
            group.rank
        }
        self._idle = _idle[device, tuple(torch.distributed.get_process_group_ranks(group.process_group))]
        size = max(size, LEAST_BYTES)
        with devices.made_current(device):
            self._ipc_buffer = next((each for each in self._idle if each.size >= size), None) or _IpcBuffer(
                device, size
            )
        if self._ipc_buffer in self._idle:
            self._idle.remove(self._ipc_buffer)
        self._opened: dict[int, Any] = {}  # None where that failed
        self._half: int | None = None  # the one that was written last; None before the first handshake
        self._streams: list[Any] = []  # that have copies to or from an IPC buffer
        for other in list(_live):
            other.settle()
        _live.add(self)

    def stage(self, outgoing: Sequence[Rows]) -> list[int] | None:
        """Where each kind of row lies, or None if they are not in the IPC buffer."""
        half = (self._ipc_buffer.size - _ALIGNMENT) // (2 * _ALIGNMENT) * _ALIGNMENT
        sizes = [-(-each.data.nbytes // _ALIGNMENT) * _ALIGNMENT for each in outgoing]
        if self._half is None or sum(sizes) > half or outgoing[0].data.device != self.device:
            return None
        self._half = 1 - self._half
        offsets = [_ALIGNMENT + self._half * half + sum(sizes[:i]) for i in range(len(sizes))]
        for offset, rows in zip(offsets, outgoing, strict=True):
            self._copy(self._ipc_buffer.memory.write, offset, rows.data.contiguous())
        return offsets

    def for_header(self) -> dict[str, Any]:
        """Waits for this rank's copies."""
        self.settle()
        return {
            "offer": self._ipc_buffer.offer,
            "opened": [r for r, memory in self._opened.items() if memory],
        }

    def take_offers(self, headers: Headers) -> None:
        self._half = self._half or 0
        for rank in self._neighbours & headers.keys() - self._opened.keys():
            if "offer" in headers[rank]:
                self._opened[rank] = self._open(rank, *headers[rank]["offer"])

    def fetch(self, headers: Headers, source: int, kind: int, into: Tensor) -> None:
        before = sum(headers[source]["counts"][kind][: self._rank])
        self._copy(
            self._opened[source].read, headers[source]["staged"][kind] + before * into[:1].nbytes, into
        )

    def settle(self) -> None:
        while self._streams:
            self._streams.pop().synchronize()

    def close(self) -> None:
        self.settle()
        with devices.made_current(self.device):
            self._opened.clear()
        self._idle.append(self._ipc_buffer)

    def _copy(self, copy: Callable[[int, Any, int], None], offset: int, rows: Tensor) -> None:
        if rows.numel():
            stream = devices.module_of(self.device).current_stream(self.device)
            self._streams += [] if stream in self._streams else [stream]
            with devices.made_current(self.device):
                copy(offset, capsule(as_bytes(rows)), stream.cuda_stream)

    def _open(self, rank: int, handle: str, size: int, signature: str) -> Any:
        try:
            with devices.made_current(self.device):
                memory = library.module(self.device).PeerMemory.open(bytes.fromhex(handle), size)
            found = torch.zeros(1, _SIGNATURE_BYTES, dtype=torch.uint8, device=self.device)
            self._copy(memory.read, 0, found)
            if bytes(found[0].tolist()).hex() != signature:
                raise RuntimeError("a test copy gave other bytes")
        except RuntimeError as error:
            logger.warning(
                "rows from rank %d go through the process group, and not peer to peer: %s", rank, error
            )
            return None
        return memory


def is_direct(headers: Headers, source: int, target: int) -> bool:
    """Every rank can tell this of every pair."""
    return headers[source].get("staged") is not None and source in headers[target].get("opened", ())


class Direct(Transfer):
    """Copies what it can from the neighbours' IPC buffers. `post` sends the rest, if any rank has any."""

    def __init__(
        self,
        peers: Peers | None,
        headers: Headers,
        rank: int,
        outgoing: Sequence[Rows],
        incoming: list[list[int]],
        post: Callable[[Sequence[Rows], list[list[int]]], Transfer],
    ) -> None:
        ranks, kinds = sorted(headers), range(len(outgoing))
        super().__init__(outgoing, incoming, outgoing[0].data.device)

        def is_posted(source: int, target: int) -> bool:
            return source != target and not is_direct(headers, source, target)

        for kind, sent, received in zip(kinds, self._sent, self._received, strict=True):
            for source, part in enumerate(received.of_each_rank()):
                if source == rank:
                    part.copy_(sent.of_each_rank()[rank])
                elif peers is not None and is_direct(headers, source, rank):
                    peers.fetch(headers, source, kind, part)
        self._peers, self._rest = peers, None
        if any(
            is_posted(s, t) and any(each[t] for each in headers[s]["counts"]) for s in ranks for t in ranks
        ):
            targets = {t for t in ranks if is_posted(rank, t)}
            counts = [[count * is_posted(s, rank) for s, count in enumerate(each)] for each in incoming]
            self._rest = post([each.only(targets) for each in self._sent], counts)

    def wait(self, seconds: float) -> None:
        with self._lock:
            if self._peers is not None:
                self._peers.settle()  # the caller may have changed to another stream
            rest, self._rest, self._sent = self._rest, None, []
            if rest is None:
                return
            rest.wait(seconds)
            self.dead, self.fatal, self.waited_ns = rest.dead, rest.fatal, rest.waited_ns
            if self.fatal is not None:
                self._rest = rest  # the backend may still be using its memory
                return
            with torch.inference_mode(self._received[0].data.is_inference()):
                for whole, posted in zip(self._received, rest.received(), strict=True):
                    for place, part in zip(whole.of_each_rank(), posted.of_each_rank(), strict=True):
                        place[: len(part)].copy_(part)
