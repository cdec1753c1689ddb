"""What one worker process is asked to do, and the environment that it runs in."""

import os
from dataclasses import dataclass

from stretto.bench import isa
from stretto.bench.presets import Shape
from stretto.bench.rows import BASELINE, ROW_NAMED, Row

_NO_NETWORK = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Job:
    model: str
    shape: Shape
    threads: int  # 0 until the machine has been asked for PyTorch's default
    isa: str
    parts: tuple[str, ...]
    cache: str
    row_name: str = BASELINE
    device: str = "cpu"
    dtype: str = "float32"  # in which the model is loaded, before a row converts it

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def row(self) -> Row:
        return ROW_NAMED[self.row_name]

    def environment(self) -> dict[str, str]:
        threads = dict.fromkeys(
            ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if self.threads else (), str(self.threads)
        )
        return {**os.environ, **threads, **_NO_NETWORK, **isa.variables(self.isa)}
