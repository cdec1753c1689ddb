"""One loaded and compiled pipeline, which makes a picture or a video for each prompt."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stretto import api
from stretto.base.errors import CommandError, UsageError
from stretto.base.messages import warn
from stretto.generation.request import SCHEDULERS, Request
from stretto.generation.resolve import PipelineCall
from stretto.loading import adapters, pipelines


class Generator:
    def __init__(self, request: Request, call: PipelineCall, device: torch.device) -> None:
        self.pipe = _load(request, call).to(device)
        _compile(self.pipe, request)
        self._request = request
        self._arguments = adapters.match_channels(self.pipe, call.arguments)
        self._has_run = False

    def generate(
        self, prompt: str | None, negative_prompt: str | None, seed: int, line: int = 0
    ) -> list[Any]:
        """One image, or a video's frames. `line` is the prompt's in a file, for warnings."""
        texts = {"prompt": prompt, "negative_prompt": negative_prompt}
        labels = (f"line {line}: {name}" if line else f"--{name.replace('_', '-')}" for name in texts)
        _warn_if_cut(self.pipe, dict(zip(labels, texts.values(), strict=True)))
        arguments = {name: each for name, each in self._arguments.items() if name not in texts}
        frames = draw(
            self.pipe, seed, **arguments, **{k: text for k, text in texts.items() if text is not None}
        )
        if not self._has_run:
            self._warn_if_rounded(frames)
            self._has_run = True
        return frames

    def _warn_if_rounded(self, frames: list[Any]) -> None:
        for flag, asked, made in (
            ("--size", self._request.size, frames[0].size),
            ("--frames", self._request.frames, len(frames)),
        ):
            if asked not in (None, made):
                warn(f"the model cannot make that {flag}, and has rounded it")


def draw(pipe: Any, seed: int, **settings: Any) -> list[Any]:
    """One image, or a video's frames. Noise comes from the CPU, so a seed means the same on any device."""
    from PIL import Image

    torch.manual_seed(seed)  # SD3's ControlNet pipeline encodes its picture without the generator.
    result = pipe(generator=torch.Generator().manual_seed(seed), output_type="np", **settings)
    if any(getattr(result, "nsfw_content_detected", None) or ()):
        raise CommandError(f"the model's safety checker withheld the image of seed {seed}")
    frames = result.frames[0] if hasattr(result, "frames") else result.images[:1]
    if not all(np.isfinite(frame).all() for frame in frames):
        raise CommandError("the result is not finite: the weights are damaged, or overflow at this --dtype")
    return [Image.fromarray((frame * 255).round().astype(np.uint8)) for frame in frames]


def _load(request: Request, call: PipelineCall) -> Any:
    sources = [source for source, _, _ in request.controlnet]
    controls = adapters.load_controls(call.control_class, sources, request.dtype)
    pipe = pipelines.load(request.model, request.dtype, call.pipeline, **controls)
    adapters.check_controls_fit(pipe, sources)
    adapters.load_loras(pipe, request.lora)
    if request.scheduler:
        pipelines.set_scheduler(pipe, SCHEDULERS[request.scheduler])
    return pipe


def _compile(pipe: Any, request: Request) -> None:
    if request.attention == "video_sparse":
        from stretto.attention.sparse import gates

        for part in pipe.components.values():
            if gates.left_behind(part):
                gates.load_gates(part)
    try:
        api.compile(pipe, precision=request.precision, attention=request.attention)
    except ValueError as error:
        if request.attention is None:
            raise
        raise UsageError(f"argument --attention: {error}") from None


def _warn_if_cut(pipe: Any, prompts: Mapping[str, str | None]) -> None:
    """Warns of a prompt that even the text encoder with the longest reach would cut."""
    tokenizers = [
        part for name, part in sorted(pipe.components.items()) if name.startswith("tokenizer") and part
    ]
    if not tokenizers:
        return
    tokenizer = max(tokenizers, key=lambda each: each.model_max_length)
    length = inspect.signature(pipe.__call__).parameters.get("max_sequence_length")
    limit = min(tokenizer.model_max_length, (length and length.default) or math.inf)
    for flag, prompt in prompts.items():
        if (tokens := len(tokenizer(prompt or "").input_ids)) > limit:
            warn(f"{flag} has {tokens} tokens; the text encoder reads {limit}")
