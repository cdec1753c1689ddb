"""Loading a diffusers pipeline and running it, for `stretto generate` and the demo."""

import inspect
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import stretto
from stretto.cli.errors import CommandError, UsageError, debugging, one_line, warn
from stretto.platforms import usable_cores


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or else the platform's. Also keeps PyTorch's threads within any quota."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if name is None:
        manager = stretto.current_platform.device_manager
        manager.set_device(device := manager.get_devices()[0])
        return device
    kind = name.partition(":")[0]
    try:
        if kind != "cpu" and kind == stretto.current_platform.device_type:
            manager = stretto.current_platform.device_manager
            manager.set_device(name)  # which imports the extension that makes the type known to PyTorch
            return manager.get_devices()[0] if name == kind else torch.device(name)
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:
        raise UsageError(
            f"argument --device: must be a device that PyTorch can use here; got {name!r} ({one_line(error)})"
        ) from error
    return device


def quiet_libraries() -> None:
    """Hides the libraries' advice to programmers and their loading bars. Download bars stay."""
    if debugging():
        return
    import diffusers
    import transformers
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

    warnings.simplefilter("ignore", FutureWarning)
    downloads_have_bars = not are_progress_bars_disabled()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    if downloads_have_bars:
        enable_progress_bars()


@contextmanager
def loading(flag: str, source: str) -> Iterator[None]:
    """Reports any failure as that of the argument."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        where = "" if os.path.exists(source) else ", which is no folder here, from the hub"
        raise CommandError(f"cannot load {flag} {source!r}{where}: {one_line(error)}") from error


def _single_file_class(path: str) -> str:
    from safetensors import safe_open

    with safe_open(path, framework="pt") as file:
        names = list(file.keys())
    if not any(name.startswith("model.diffusion_model.input_blocks.") for name in names):
        raise CommandError("it must be a whole Stable Diffusion 1.x, 2.x or XL checkpoint, and holds no UNet")
    is_xl = any(name.startswith("conditioner.embedders.") for name in names)
    return "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline"


def saved_class(source: str) -> tuple[Any, dict[str, Any]]:
    """The class of the pipeline at `source`, and its index of components. Reads no weights."""
    import diffusers

    with loading("--model", source):
        if os.path.isfile(source):
            return getattr(diffusers, _single_file_class(source)), {}
        index = diffusers.DiffusionPipeline.load_config(source)
        name = index.get("_class_name")
        if not isinstance(name, str) or not name.endswith("Pipeline") or not hasattr(diffusers, name):
            raise CommandError(f"its class must be one of diffusers' own pipelines; got {name!r}")
        return getattr(diffusers, name), index


def load(source: str, dtype: str = "float32", pipeline: Any = None, **components: Any) -> Any:
    """The model at a hub id, in a folder or in a single file, as the class `pipeline` or its own."""
    quiet_libraries()
    pipeline = pipeline or saved_class(source)[0]
    settings = {"torch_dtype": getattr(torch, dtype), **components}
    with loading("--model", source):
        if not os.path.isfile(source):
            return pipeline.from_pretrained(source, **settings)
        # The file holds weights alone. diffusers takes the configuration and the tokenizer from the hub,
        # unless the file lies in a diffusers folder that has them.
        folder = Path(source).absolute().parent
        config = {"config": str(folder)} if (folder / "model_index.json").is_file() else {}
        return pipeline.from_single_file(source, **settings, **config)


def check_scheduler(source: str) -> None:
    """Refuses the models whose configuration `--scheduler`'s choices would read, and make noise with."""
    from diffusers import DDIMScheduler

    if os.path.isfile(source):
        return
    with loading("--model", source):
        config = DDIMScheduler.load_config(source, subfolder="scheduler")
    is_flow = config.get("use_flow_sigmas") or "beta_schedule" not in config
    if is_flow or config.get("timestep_type") == "continuous":
        raise UsageError(
            f"argument --scheduler: needs a model with a beta schedule and whole timesteps; got {source!r}"
        )


def has_alpha(source: str) -> bool:
    """Whether the model's VAE decodes to RGBA. Reads no weights."""
    from diffusers import AutoencoderKL

    with loading("--model", source):
        config = AutoencoderKL.load_config(source, subfolder="vae")
    channels = (config[name] for name in ("out_channels", "input_channels", "in_channels") if name in config)
    return next(channels, None) == len("RGBA")


def set_scheduler(pipe: Any, class_name: str) -> None:
    import diffusers

    pipe.scheduler = getattr(diffusers, class_name).from_config(pipe.scheduler.config)


def warn_if_cut(pipe: Any, prompts: Mapping[str, str | None]) -> None:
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
