"""From a request to a pipeline class and its arguments, all checked before any weight is loaded."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from stretto.base.errors import UsageError
from stretto.generation import media
from stretto.generation.request import IMAGE_SUFFIXES, LARGEST_SIDE, SMALLEST_SIDE, VIDEO_SUFFIXES, Request
from stretto.loading import adapters, pipelines

_DEFAULT_FPS = 16
# Every family's VAE and patches divide this.
_SIDE_MULTIPLE = 16
# A temporal VAE that is not causal decodes all frames at once unless told otherwise.
_DECODED_AT_ONCE = 8
_ALPHA_SUFFIXES = (".png", ".webp")

Parameters = Mapping[str, inspect.Parameter]


@dataclass(frozen=True)
class PipelineCall:
    pipeline: Any  # the class
    control_class: str | None
    arguments: dict[str, Any]
    fps: int | None  # None for an image
    has_alpha: bool

    @property
    def suffixes(self) -> tuple[str, ...]:
        if self.fps is not None:
            return VIDEO_SUFFIXES
        return _ALPHA_SUFFIXES if self.has_alpha else IMAGE_SUFFIXES

    @property
    def reads_negative_prompt(self) -> bool:
        takes = _parameters(self.pipeline)
        return "negative_prompt" in takes and "true_cfg_scale" not in takes


def _parameters(pipeline: Any) -> Parameters:
    return inspect.signature(pipeline.__call__).parameters


def _pipeline_class(request: Request, saved: Any, index: dict[str, Any], control_class: str | None) -> Any:
    """The saved pipeline's relative for the task, by the way that diffusers names them."""
    import diffusers

    if "num_frames" in _parameters(saved):
        if control_class:
            raise UsageError(f"argument --controlnet: needs an image model; got {saved.__name__}")
        # Only these checkpoints serve both text to video and image to video.
        if not (request.image and index.get("expand_timesteps")):
            return saved
        task = "ImageToVideo"
    else:
        control = {None: "", adapters.T2I_ADAPTER: "Adapter"}.get(control_class, "ControlNet")
        task = control + ("Img2Img" if request.image else "")
    family = re.sub(r"(ControlNet|Adapter)?(Img2Img|Inpaint|ImageToVideo)?Pipeline$", "", saved.__name__)
    pipeline = getattr(diffusers, f"{family}{task}Pipeline", None)
    if pipeline is None:
        flags = [flag for flag in ("--controlnet", "--image") if getattr(request, flag[2:])]
        raise UsageError(
            f"diffusers has no pipeline for {family} with {' and '.join(flags) or 'a prompt alone'}"
        )
    slot = inspect.signature(pipeline.__init__).parameters.get("controlnet")
    if slot and control_class and not re.search(rf"\b{control_class}\b", str(slot.annotation)):
        raise UsageError(f"argument --controlnet: must be made for {family}; got a {control_class}")
    return pipeline


def _plain_arguments(request: Request, pipeline: Any) -> dict[str, Any]:
    takes, name = _parameters(pipeline), pipeline.__name__
    strength = request.image[1] if request.image else None
    call = {}
    for flag, value, *parameters in (
        ("--prompt", request.prompt, "prompt"),
        ("--negative-prompt", request.negative_prompt, "negative_prompt"),
        ("--steps", request.steps, "num_inference_steps"),
        ("--guidance", request.guidance, "guidance_scale", "max_guidance_scale"),
        ("--frames", request.frames, "num_frames"),
        ("--image's strength", strength, "strength"),
    ):
        if value is not None:
            parameter = next((each for each in parameters if each in takes), None)
            if parameter is None:
                raise UsageError(f"argument {flag}: must be left out, since {name} takes none; got {value!r}")
            call[parameter] = value
    if request.prompt is None and "prompt" in takes:
        raise UsageError(f"argument --prompt: is needed by {name}")
    if request.negative_prompt is not None and "true_cfg_scale" in takes:
        raise UsageError(f"argument --negative-prompt: must be left out, since {name} would ignore it")
    if request.lora and not hasattr(pipeline, "load_lora_weights"):
        raise UsageError(f"argument --lora: must be left out, since diffusers loads none into {name}")
    if request.image and "strength" in takes:
        strength = float(takes["strength"].default if strength is None else strength)
        if request.steps * strength < 1:
            raise UsageError(
                f"argument --image: its strength times --steps must be at least 1; "
                f"got {strength:g} x {request.steps}"
            )
    if "decode_chunk_size" in takes:
        call["decode_chunk_size"] = _DECODED_AT_ONCE
    if request.fps and "fps" in takes:
        call["fps"] = request.fps
    return call


def _size(request: Request, takes: Parameters, pictures: list[Any]) -> tuple[int, int] | None:
    if request.size or not pictures:
        return request.size
    if "num_frames" in takes and takes["width"].default:
        return takes["width"].default, takes["height"].default
    width, height = (side - side % _SIDE_MULTIPLE for side in pictures[0].size)
    if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in (width, height)):
        raise UsageError(
            f"argument --size: is needed unless the picture's sides are from {SMALLEST_SIDE} to "
            f"{LARGEST_SIDE}; got a picture of {pictures[0].width}x{pictures[0].height}"
        )
    return width, height


def _picture_arguments(request: Request, pipeline: Any, start: Any, controls: list[Any]) -> dict[str, Any]:
    takes, name = _parameters(pipeline), pipeline.__name__
    if start is None and "image" in takes and takes["image"].default is inspect.Parameter.empty:
        raise UsageError(f"argument --image: is needed by {name}")
    if start is not None and "image" not in takes:
        raise UsageError(f"argument --image: must be left out, since {name} starts from a prompt alone")
    size = _size(request, takes, controls if start is None else [start])
    if size is None:
        return {}
    if "width" not in takes and start is None:
        raise UsageError(f"argument --size: must be left out, since {name} takes none")
    call: dict[str, Any] = {"width": size[0], "height": size[1]} if "width" in takes else {}
    if start is not None:
        call["image"] = media.fit(start, size)
    if controls:
        fitted = [media.fit(control, size) for control in controls]
        scales = [1.0 if scale is None else scale for _, _, scale in request.controlnet]
        kind = "adapter" if "adapter_conditioning_scale" in takes else "controlnet"
        call["control_image" if "control_image" in takes else "image"] = (
            fitted if len(controls) > 1 else fitted[0]
        )
        call[f"{kind}_conditioning_scale"] = scales if len(controls) > 1 else scales[0]
    return call


def _fps(request: Request, pipeline: Any) -> int | None:
    takes, name = _parameters(pipeline), pipeline.__name__
    if "num_frames" in takes:
        return request.fps or (takes["fps"].default if "fps" in takes else None) or _DEFAULT_FPS
    if request.fps:
        raise UsageError(f"argument --fps: must be left out, since {name} makes no video; got {request.fps}")
    return None


def _check_attention(name: str, pipeline: Any) -> None:
    """What can be told before the model is loaded."""
    from stretto.attention import registry

    kind = registry.find(name, "cpu")
    if isinstance(kind, str):
        raise UsageError(f"argument --attention: must name a backend, but {kind}; got {name!r}")
    if kind.paged or (kind.needs_grid and "num_frames" not in _parameters(pipeline)):
        raise UsageError(
            f"argument --attention: for {pipeline.__name__}, must be a backend such as flash or sage; "
            f"got {name!r}"
        )


def resolve(request: Request) -> PipelineCall:
    start = media.read_picture("--image", request.image[0]) if request.image else None
    controls = [media.read_picture("--controlnet", path) for _, path, _ in request.controlnet]
    for source, _ in request.lora:
        adapters.check_lora_file(source)
    pipelines.quiet_libraries()
    control_class = adapters.control_class([source for source, _, _ in request.controlnet])
    saved, index = pipelines.saved_class(request.model)
    pipeline = _pipeline_class(request, saved, index, control_class)
    if request.attention is not None:
        _check_attention(request.attention, pipeline)
    if request.scheduler:
        pipelines.check_scheduler(request.model)
    call = _plain_arguments(request, pipeline) | _picture_arguments(request, pipeline, start, controls)
    fps = _fps(request, pipeline)
    has_alpha = fps is None and "vae" in index and pipelines.has_alpha(request.model)
    return PipelineCall(pipeline, control_class, call, fps, has_alpha)


def check_suffix(flag: str, name: str, call: PipelineCall) -> None:
    if not name.lower().endswith(call.suffixes):
        model = call.pipeline.__name__ + ", whose pictures have transparency" * call.has_alpha
        raise UsageError(
            f"argument {flag}: for {model}, must be a name that ends in "
            f"{' or '.join(call.suffixes)}; got {name!r}"
        )
    if name.lower().endswith(".mp4") and find_spec("av") is None:
        raise ModuleNotFoundError(name="av")
