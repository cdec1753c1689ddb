"""Runs the sections of the attention benchmark, and joins their tables."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from stretto.base.messages import debugging, one_line, printable

VERSION = 1
# Each section's name, and its module in this package.
SECTIONS = {
    "flash": "flash",
    "decode": "decode",
    "sparse": "sparse",
    "wan-block": "block",
    "sage": "sage",
    "memory": "footprint",
}


def _section(name: str) -> Any:
    return import_module(f"{__package__}.{SECTIONS[name]}")


def measure(names: Sequence[str], rounds: int, quick: bool) -> dict[str, Any]:
    import torch

    from stretto.bench.attention.timing import Run
    from stretto.bench.machine import describe
    from stretto.bench.schedule import progress

    machine = describe(torch.get_num_threads())
    threads = machine.pop("threads")
    settings = Run(quick, threads, rounds, machine["fma_peak_gflops"] * 1e9)
    sections, failures = {}, {}
    for name in names:
        progress(f"Measuring {name}")
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                sections[name] = _section(name).measure(settings)
        except Exception as error:  # the others' minutes are not lost
            if debugging():
                raise
            failures[name] = one_line(error)
    return {
        "version": VERSION,
        "benchmark": "attention",
        "quick": quick,
        "threads": threads,
        "rounds": rounds,
        "machine": machine,
        "packages": {"torch": str(torch.__version__)},
        "sections": sections,
        "failures": failures,
    }


def render(document: Mapping[str, Any]) -> str:
    machine, threads = document["machine"], document["threads"]
    heading = (
        f"Attention; {threads} thread{'s' * (threads > 1)} of {machine['cpu']}; "
        f"fp32 FMA peak {machine['fma_peak_gflops']:.0f} GFLOP/s ({machine['isa']})"
    )
    if document["quick"]:
        heading += "; tiny shapes, whose times mean nothing"
    tables = [_section(name).render(result) for name, result in document["sections"].items()]
    failures = [f"{name} failed: {why}" for name, why in document["failures"].items()]
    return "\n\n".join([printable(heading), *tables, *failures])
