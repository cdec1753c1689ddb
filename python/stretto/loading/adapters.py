"""The LoRAs, ControlNets and T2I-Adapters of `stretto generate`."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import torch

from stretto.base.errors import CommandError, UsageError
from stretto.base.messages import one_line, warn
from stretto.loading.pipelines import loading

T2I_ADAPTER = "T2IAdapter"


def control_class(sources: Sequence[str]) -> str | None:
    """The name of the class that all `sources` hold, from their configurations alone."""
    from diffusers import ControlNetModel

    names = set()
    for source in sources:
        with loading("--controlnet", source):
            name = ControlNetModel.load_config(source)["_class_name"]
        if name != T2I_ADAPTER and not name.endswith("ControlNetModel"):
            raise UsageError(
                f"argument --controlnet: must be a ControlNet or a T2I-Adapter; got {source!r}, a {name}"
            )
        names.add(name)
    if len(names) > 1:
        raise UsageError(
            f"argument --controlnet: all must be of one class; got {' and '.join(sorted(names))}"
        )
    return next(iter(names), None)


def load_controls(class_name: str | None, sources: Sequence[str], dtype: str) -> dict[str, Any]:
    """The component that a pipeline's constructor takes for them."""
    import diffusers

    if class_name is None:
        return {}
    models = []
    for source in sources:
        with loading("--controlnet", source):
            models.append(
                getattr(diffusers, class_name).from_pretrained(source, torch_dtype=getattr(torch, dtype))
            )
    if class_name == T2I_ADAPTER:
        return {"adapter": diffusers.MultiAdapter(models).eval() if len(models) > 1 else models[0]}
    return {"controlnet": models if len(models) > 1 else models[0]}


def check_controls_fit(pipe: Any, sources: Sequence[str]) -> None:
    """Catches a ControlNet for another Stable Diffusion, which would fail deep inside the first step."""
    if not sources or not hasattr(pipe, "unet") or not hasattr(pipe, "controlnet"):
        return
    needed = pipe.unet.config.cross_attention_dim
    for source, net in zip(sources, getattr(pipe.controlnet, "nets", [pipe.controlnet]), strict=True):
        if (width := net.config.cross_attention_dim) != needed:
            raise UsageError(
                f"argument --controlnet: must be made for this model, whose text is {needed} wide; "
                f"got {source!r}, made for {width}"
            )


def match_channels(pipe: Any, call: dict[str, Any]) -> dict[str, Any]:
    """`call`, with grey pictures for the T2I-Adapters that take one channel, as those for edges do."""
    if not hasattr(pipe, "adapter"):
        return call

    def matched(adapter: Any, picture: Any) -> Any:
        return picture.convert("L") if adapter.config.in_channels == 1 else picture

    if isinstance(call["image"], list):
        return call | {"image": list(map(matched, pipe.adapter.adapters, call["image"]))}
    return call | {"image": matched(pipe.adapter, call["image"])}


def check_lora_file(source: str) -> None:
    from safetensors import safe_open

    if os.path.isfile(source):
        with loading("--lora", source), safe_open(source, framework="pt"):
            pass


def _location(source: str) -> tuple[str, str | None]:
    """A folder or a hub id, and the file in it if `source` names one."""
    if os.path.isfile(source):
        return os.path.split(os.path.abspath(source))
    owner, name, *path = source.split("/", 2)
    return f"{owner}/{name}", next(iter(path), None)


def fetch_lora(source: str) -> str:
    """The file of a hub id that names one. Otherwise the folder of its newest revision, without weights."""
    from huggingface_hub import hf_hub_download, snapshot_download

    place, file = _location(source)
    with loading("--lora", source):
        return hf_hub_download(place, file) if file else snapshot_download(place, allow_patterns="*.json")


@contextmanager
def _loader_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("diffusers"), BufferingHandler(sys.maxsize)
    level, handlers = logger.level, logger.handlers
    logger.setLevel(logging.WARNING)
    logger.handlers = [handler]
    try:
        yield handler.buffer
    finally:
        logger.setLevel(level)
        logger.handlers = handlers


def load_loras(pipe: Any, loras: Sequence[tuple[str, float | None]]) -> None:
    names = [f"lora{index}" for index in range(len(loras))]
    has_two_denoisers = getattr(pipe, "transformer_2", None) is not None
    for name, (source, _) in zip(names, loras, strict=True):
        place, file = _location(source)
        settings = {"weight_name": file, "adapter_name": name, "use_safetensors": True}
        with loading("--lora", source), _loader_warnings() as warnings:
            pipe.load_lora_weights(place, **settings)
            if has_two_denoisers:
                pipe.load_lora_weights(place, **settings, load_into_transformer_2=True)
            if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
                raise CommandError(f"none of its weights is for a layer of {type(pipe).__name__}")
        for message in {record.getMessage() for record in warnings}:
            if "unexpected keys" in message:
                warn(f"--lora {source!r} fits in part: {one_line(CommandError(message))}")
    if loras:
        pipe.set_adapters(names, [1.0 if scale is None else scale for _, scale in loras])
