"""Loads a diffusers pipeline from a hub id, a folder or a single file."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stretto.base.errors import CommandError, UsageError
from stretto.base.messages import debugging, one_line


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
