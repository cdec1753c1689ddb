"""What to generate. A single prompt, a file of prompts and a Ray worker all describe their work so."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_MODEL = "nota-ai/bk-sdm-small"
SMALLEST_SIDE = 64
LARGEST_SIDE = 4096
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".mp4", ".gif", ".webp")
SCHEDULERS = {
    "ddim": "DDIMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "lcm": "LCMScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}


@dataclass(frozen=True)
class Request:
    """Each field is named after its option of `stretto generate`. None leaves the choice to the pipeline."""

    model: str = DEFAULT_MODEL
    prompt: str | None = None
    negative_prompt: str | None = None
    image: tuple[Path, float | None] | None = None  # the picture to start from, and its strength
    lora: Sequence[tuple[str, float | None]] = ()  # each with its scale
    controlnet: Sequence[tuple[str, Path, float | None]] = ()  # each with its picture and its scale
    size: tuple[int, int] | None = None
    frames: int | None = None
    fps: int | None = None
    steps: int = 25
    guidance: float | None = None
    scheduler: str | None = None
    dtype: str = "float32"
    precision: str = "exact"
    attention: str | None = None
    device: str | None = None

    def input_pictures(self) -> list[tuple[str, Path]]:
        """With their options."""
        pictures = [("--controlnet", picture) for _, picture, _ in self.controlnet]
        return pictures + ([("--image", self.image[0])] if self.image else [])
