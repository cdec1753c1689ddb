"""Turns jobs into the bytes of files. The same here and on a cluster."""

import traceback
from pathlib import Path

import torch

from stretto.base.errors import CommandError
from stretto.base.messages import debugging, one_line
from stretto.generation import media
from stretto.generation.batch.job import Batch, Job, Outcome
from stretto.generation.generator import Generator


class Worker:
    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch, self._device = batch, device
        self.generator = Generator(batch.request, batch.call, device)
        self.generator.pipe.set_progress_bar_config(leave=False, disable=None)

    def _draw(self, job: Job) -> bytes:
        frames = self.generator.generate(job.prompt, job.negative_prompt, job.seed, job.line)
        return media.encode(frames, Path(job.file).suffix, self._batch.call.fps)

    def make(self, job: Job) -> Outcome:
        """Raises only if no further job could succeed."""
        try:
            return Outcome(job, self._draw(job))
        except Exception as error:
            if debugging():
                traceback.print_exc()
            failure = one_line(error)
        try:
            torch.zeros(1, device=self._device).item()
        except Exception:
            raise CommandError(f"{self._device} has stopped working: {failure}") from None
        return Outcome(job, failure=failure)
