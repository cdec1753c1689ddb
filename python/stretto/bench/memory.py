"""This process's peak resident memory since a chosen moment, and its allocator. Only Linux has these."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path


def reset_peak() -> bool:
    """Returns freed memory to the system and forgets the peak so far. False where that cannot be done."""
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def keep_freed() -> None:
    """Has glibc reuse large blocks, so that a kernel's time does not include its output's page faults."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def peak_bytes() -> int | None:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else None
