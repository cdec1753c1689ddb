"""Whether the peers' int8 products can saturate."""

import platform
from contextlib import suppress
from pathlib import Path

from stretto.bench.job import Job


def needs_seven_bit_weights(job: Job) -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits. The peers document 7-bit weights for it."""
    if job.isa == "avx2":
        return True
    with suppress(OSError):
        if "vnni" in Path("/proc/cpuinfo").read_text():
            return False
    return platform.machine().lower() in ("x86_64", "amd64")


def weight_type(job: Job, quantised: bool) -> str:
    """For the names of cache entries."""
    if not quantised:
        return "float"
    return "int7" if needs_seven_bit_weights(job) else "int8"
