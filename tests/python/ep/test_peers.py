"""The order of copies to an IPC buffer, on a stream that runs nothing until it is waited for."""

from types import SimpleNamespace

import torch

from stretto.base import devices
from stretto.ep.collectives import peers
from stretto.runtime.cuda import library


class _LateStream:
    cuda_stream = 1

    def __init__(self):
        self.queued, self.done = [], []

    def synchronize(self):
        self.done, self.queued = self.done + self.queued, []


def test_a_ipc_buffer_holds_its_signature_before_it_is_offered(monkeypatch):
    stream = _LateStream()

    def write(offset, data, _):
        stream.queued.append((offset, bytes(torch.from_dlpack(data).tolist()).hex()))

    cuda = SimpleNamespace(PeerMemory=lambda size: SimpleNamespace(handle=b"", write=write))
    monkeypatch.setattr(library, "module", lambda device: cuda)
    monkeypatch.setattr(devices, "module_of", lambda _: SimpleNamespace(current_stream=lambda *_: stream))
    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda group: [0, 1])

    group = SimpleNamespace(rank=0, hosts=[0, 0], process_group=None)
    *_, signature = peers.Peers(group, devices.CPU, 0).for_header()["offer"]
    assert stream.done == [(0, signature)]
