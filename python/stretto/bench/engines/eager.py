"""PyTorch as it comes, and in channels-last layout: in the model's dtype, or converted to the row's."""

import torch

from stretto.bench import peaks, workload
from stretto.bench.engines import Call, Engine
from stretto.bench.job import Job
from stretto.bench.rows import BASELINE


class Eager(Engine):
    def __init__(self, job: Job, part: str) -> None:
        super().__init__(job, part)
        torch.set_num_threads(job.threads)
        self.module = workload.place_part(job, part)
        self.dtype = job.row.dtype or job.dtype

    def convert(self) -> None:
        if not self.job.on_cpu:
            torch.backends.cudnn.benchmark = True  # times the convolution algorithms in the first call
        if self.dtype != self.job.dtype:
            self.module.to(getattr(torch, self.dtype))
        workload.make_channels_last(self.module)

    def start(self) -> Call:
        if self.job.row_name != BASELINE:
            self.convert()
        return workload.bind(self.module, self.job, self.part, self.dtype)

    def arithmetic(self) -> dict[str, float]:
        return {peaks.OF_DTYPE[self.dtype]: 1.0}


ENGINE = Eager
