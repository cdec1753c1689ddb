"""The device of `--device`, as a worker sees it: its name, its warm-up and its memory."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from stretto.base import devices
from stretto.base.errors import UsageError
from stretto.loading.devices import choose_device

# Stretto checks its kernels in the first call and captures its graph in the second, or later if it had to
# plan again. Inductor records its graph in the second. The rest let the clocks rise.
WARM_UP_CALLS = 10
# A call takes milliseconds, so a round needs more of them than on a CPU.
ROUND_CALLS = 200


def find(name: str) -> torch.device:
    threads = torch.get_num_threads()
    device = torch.empty(1, device=choose_device(name)).device  # which has an index
    torch.set_num_threads(threads)
    if devices.why_unplanned(device):
        kinds = ", ".join(devices.accelerator_types())
        raise UsageError(f"argument --device: must be cpu or of a type among {kinds}; got {name!r}")
    return device


def model_name(device: torch.device) -> str:
    return str(getattr(devices.module_of(device), "get_device_name", str)(device))


def warm_up(device: torch.device, call: Callable[[], Any]) -> bool:
    """Also forgets the peak of memory so far. False where the device keeps none."""
    for _ in range(WARM_UP_CALLS):
        call()
    module = devices.module_of(device)
    if not hasattr(module, "max_memory_reserved"):
        return False
    gc.collect()
    module.empty_cache()
    module.reset_peak_memory_stats(device)
    call()  # takes back from the driver what a call needs, which no timed call should wait for
    return True


def peak_bytes(device: torch.device) -> int:
    """Reserved, not allocated: what a captured graph works in counts as free to the allocator."""
    return int(devices.module_of(device).max_memory_reserved(device))
