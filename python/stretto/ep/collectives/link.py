"""The protocol between ranks. A call is a handshake, where they compare what they were asked, and then rows.

Everything is posted from the caller's thread, in the order of the calls, so the application can go on using
the process group.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.base.log import logger
from stretto.ep import steps
from stretto.ep.collectives.peers import Direct, Peers
from stretto.ep.collectives.transfers import AllToAll, Pairwise, Rows, Transfer
from stretto.ep.engine import Settings
from stretto.ep.errors import RankError
from stretto.ep.group import Group
from stretto.runtime.cuda import library

_VERSION = 1
_REASON_LETTERS = 300  # JSON spends up to 12 bytes on one
_HEADER_BYTES = 4096
_HEADER_BYTES_PER_RANK = 80  # three counts and a rank


class Handshake(NamedTuple):
    headers: dict[int, dict[str, Any]]  # of the ranks that came
    number: int  # names this call on all of them
    waited_ns: list[int]
    outgoing: Sequence[Rows]


def backends_of(group: Any) -> dict[str, str]:
    """By device type."""
    return dict(each.split(":") for each in dist.get_backend_config(group).split(","))


@contextmanager
def _traced(call: str, name: str, detail: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        steps.record(call, name, detail, start)


class Link:
    def __init__(self, group: Group, settings: Settings) -> None:
        self.rank, self.size = group.rank, group.size
        self._group = group.process_group
        self._settings = settings
        self._backends = backends_of(self._group)
        self._has_gloo = self._backends.get("cpu") == "gloo"
        if settings.shrink and not self._has_gloo:
            raise ValueError(f"enable_shrink needs gloo in the process group; got {self._backends}")
        self.masked: set[int] = set()
        self.lost: set[int] = set()
        self._failure: RankError | None = None
        self._unfinished: list[Transfer] = []
        self._handshakes = 0
        self._ranks = group
        # For headers, if the group takes no CPU tensors. The thread's current device may be another rank's.
        self._device: torch.device | None = getattr(self._group, "bound_device_id", None)
        self._peers: Peers | None = None
        # A rank that is left out could not say when it has finished reading.
        self._seeks_peers = not settings.shrink and group.hosts.count(group.hosts[group.rank]) > 1

    def shake_hands(self, terms: dict[str, Any], outgoing: Sequence[Rows] = (), **notes: Any) -> Handshake:
        """All ranks must name the same `terms`. `outgoing` has each kind of row that `send` will carry."""
        self._settle()
        counts = [each.counts for each in outgoing]
        if outgoing and outgoing[0].data.device.type in self._backends:
            self._device = outgoing[0].data.device
        if outgoing and (peers := self._find_peers(outgoing[0].data.device)):
            notes["staged"] = peers.stage(outgoing)
        transfer = self._post_header({"terms": terms, "counts": counts, "number": self._handshakes, **notes})
        with _traced(terms["call"], "wait", "for the other ranks"):
            self._await(transfer)
        texts = (each.numpy().tobytes() for each in transfer.received()[0].of_each_rank())
        headers = {rank: json.loads(text) for rank, text in enumerate(texts) if text}
        if told := {rank for header in headers.values() for rank in header.get("lost", ())}:
            self.lost |= told
            self._fail_if_lost()
        try:
            self._compare(headers, terms)
        except (RankError, ValueError):
            self._fail_if_lost()
            raise
        self._handshakes = max(header["number"] for header in headers.values()) + 1
        if self._peers is not None:
            self._peers.take_offers(headers)
        return Handshake(headers, self._handshakes, transfer.waited_ns, outgoing)

    def send(self, handshake: Handshake) -> Callable[[Tensor | None], list[Rows]]:
        """Returns the function that receives, and that adds the nanoseconds of waiting to its argument.

        It goes ahead even if a rank died during the handshake: some of the others may not have noticed.
        """
        present, outgoing = sorted(handshake.headers), handshake.outgoing
        incoming = [
            [
                handshake.headers[r]["counts"][kind][self.rank] if r in handshake.headers else 0
                for r in range(self.size)
            ]
            for kind in range(len(outgoing))
        ]
        if len(present) == self.size and any(header.get("staged") for header in handshake.headers.values()):
            transfer: Transfer = Direct(
                self._peers,
                handshake.headers,
                self.rank,
                outgoing,
                incoming,
                partial(self._start, peers=present),
            )
        else:
            transfer = self._start(outgoing, incoming, present)
        self._unfinished.append(transfer)
        sent = sum(each.data.nbytes - each.data[: each.counts[self.rank]].nbytes for each in outgoing)

        def receive(waits: Tensor | None) -> list[Rows]:
            with _traced(handshake.headers[self.rank]["terms"]["call"], "transfer", f"{sent} bytes sent"):
                self._await(transfer)
            self._fail_if_lost()
            if waits is not None:
                waits += waits.new_tensor([handshake.waited_ns, transfer.waited_ns]).sum(0)
            return transfer.received()

        return receive

    def barrier(self) -> None:
        self.shake_hands({"call": "barrier"})
        self._fail_if_lost()

    def refuse(self, reason: str) -> None:
        if self._failure is None:
            self._post_header({"refusal": reason[:_REASON_LETTERS]})

    def close(self) -> None:
        """The backend may still be using the memory of a call that nobody waited for."""
        for transfer in self._unfinished if self._failure is None else ():
            transfer.wait(self._settings.timeout)
        if self._peers is not None:
            self._peers.close()
            self._peers = None

    def _find_peers(self, device: torch.device) -> Peers | None:
        if self._seeks_peers and library.why_unavailable(device) is None:
            self._seeks_peers = False
            try:
                self._peers = Peers(
                    self._ranks, device, self._settings.host_bytes or self._settings.network_bytes
                )
            except RuntimeError as error:
                logger.warning("all rows go through the process group, and not peer to peer: %s", error)
        return self._peers

    def _compare(self, headers: dict[int, dict[str, Any]], terms: dict[str, Any]) -> None:
        if refusals := {rank: header["refusal"] for rank, header in headers.items() if "refusal" in header}:
            raise RankError(
                "; ".join(f"rank {r} gave up the call: {why}" for r, why in refusals.items()), refusals
            )
        for rank, header in headers.items():
            if header["version"] != _VERSION:
                raise ValueError(f"ranks must run the same version of Stretto; rank {rank} runs another")
            for name, value in terms.items():
                if (theirs := header["terms"].get(name)) != value:
                    raise ValueError(
                        f"ranks must agree on the {name}; got {value} here and {theirs} on rank {rank}"
                    )

    def _post_header(self, header: dict[str, Any]) -> Transfer:
        text = json.dumps(
            {"version": _VERSION, **header, **(self._peers.for_header() if self._peers else {})}
        ).encode()
        padded = bytearray(text.ljust(_HEADER_BYTES + _HEADER_BYTES_PER_RANK * self.size))
        copies = torch.frombuffer(padded, dtype=torch.uint8).expand(self.size, -1)
        peers = [r for r in range(self.size) if r == self.rank or r not in self.masked | self.lost]
        incoming = [int(rank in peers) for rank in range(self.size)]
        self._unfinished.append(self._start([Rows(copies, [1] * self.size)], [incoming], peers))
        return self._unfinished[-1]

    def _start(self, outgoing: Sequence[Rows], incoming: list[list[int]], peers: list[int]) -> Transfer:
        device = outgoing[0].data.device
        if self._has_gloo and (self._settings.shrink or self._backends.get(device.type, "gloo") == "gloo"):
            return Pairwise(self._group, outgoing, incoming, peers)
        if device.type not in self._backends:
            device = self._device or torch.device(next(iter(self._backends)))
        return AllToAll(self._group, outgoing, incoming, device)

    def _settle(self) -> None:
        while self._failure is None and self._unfinished:
            self._await(self._unfinished[0])
        self._fail_if_lost()

    def _await(self, transfer: Transfer) -> None:
        transfer.wait(self._settings.timeout)
        self.lost |= transfer.dead
        if transfer.fatal is not None:
            peer, what = transfer.fatal
            who = "a rank that the backend does not name" if peer is None else f"rank {peer}"
            message = f"{who} {what}, and the process group is now unusable"
            self._failure = self._failure or RankError(message, () if peer is None else (peer,))
            self._fail_if_lost()
        if transfer in self._unfinished:
            self._unfinished.remove(transfer)

    def _fail_if_lost(self) -> None:
        if self._failure is None and self.lost and not self._settings.shrink:
            lost = sorted(self.lost)
            self._failure = RankError("; ".join(f"rank {rank} has died" for rank in lost), lost)
            self._post_header(
                {"lost": lost}
            )  # for a rank that finished this call, and would wait in the next
        if self._failure is not None:
            raise RankError(str(self._failure), self._failure.ranks)
