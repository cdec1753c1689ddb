"""The timed parts as PyTorch modules, with their cached weights and reference outputs."""

import copy
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from stretto.base import devices
from stretto.base.errors import CommandError
from stretto.bench import accelerator
from stretto.bench.cache import Entry
from stretto.bench.inputs import make_inputs
from stretto.bench.job import Job
from stretto.bench.presets import PRESETS, Part, Shape
from stretto.loading import seeded

_WEIGHTS = "weights.safetensors"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _construct(definition: Part, depth: int | None) -> nn.Module:
    library, _, name = definition.kind.partition(".")
    kind, config = getattr(importlib.import_module(library), name), definition.config(depth)
    model = kind(kind.config_class(**config)) if library == "transformers" else kind(**config)
    if definition.equip:
        definition.equip(model)
    return model


class Workload(nn.Module):
    """A part as every engine takes it: tensors in, one tensor out. `model` is the library's own module.

    Its parameters start on the meta device.
    """

    def __init__(self, model: str, part: str, shape: Shape, dtype: str = "float32") -> None:
        super().__init__()
        definition = PRESETS[model].parts[part]
        self.model = seeded.without_weights(
            lambda: _construct(definition, shape.depth), getattr(torch, dtype)
        )
        seeded.tie_weights(self.model)
        self.call = definition.call
        self.names = tuple(make_inputs(model, part, shape))
        self.eval().requires_grad_(False)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, **dict(zip(self.names, inputs, strict=True)))


def tensors(model: str, part: str, shape: Shape, dtype: str = "float32") -> tuple[torch.Tensor, ...]:
    """The arrays of `make_inputs`."""
    return tuple(map(torch.from_numpy, make_inputs(model, part, shape, dtype=dtype).values()))


def build(model: str, part: str, shape: Shape, dtype: str = "float32") -> Workload:
    """The part with seeded weights."""
    module = Workload(model, part, shape, dtype)
    # The reference is computed in float32, whatever the model's type.
    needed, memory = 4 * sum(weight.numel() for weight in module.parameters()), psutil.virtual_memory().total
    if needed > memory:
        raise CommandError(
            f"the float32 weights of {model} take {needed / 1e9:.1f} GB and this machine has "
            f"{memory / 1e9:.1f} GB" + ("; lower --depth" if shape.depth else "")
        )
    seeded.materialise(module.model)
    return module.requires_grad_(False)


def load_part(job: Job, part: str) -> Workload:
    """What `build` gives, by way of the cache."""

    def save(folder: Path) -> dict[str, Any]:
        model = build(job.model, part, job.shape, job.dtype).model
        save_file(dict(model.named_parameters()), folder / _WEIGHTS)
        return {}

    entry = Entry(job, f"weights-{part}-{job.shape.depth or 'full'}")
    entry.ensure(save)
    module = Workload(job.model, part, job.shape, job.dtype)
    # Copies let the file's mapping go, which would count against an engine that converts its weights.
    weights = {name: tensor.clone() for name, tensor in load_file(entry.folder / _WEIGHTS).items()}
    module.model.load_state_dict(module.model.state_dict() | weights, assign=True)
    seeded.tie_weights(module.model)
    return module.requires_grad_(False)


def place_part(job: Job, part: str) -> Workload:
    """The part on the job's device."""
    module = load_part(job, part)
    if not job.on_cpu:
        device = accelerator.find(job.device)
        module.to(device)
        with devices.made_current(device):
            devices.synchronize(device)
    return module


def convolutions(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]


def make_channels_last(module: nn.Module) -> None:
    """Gives the convolutions new weights, and leaves the old ones to any twin."""
    layer: Any
    for layer in convolutions(module):
        weight = layer.weight.to(memory_format=_CHANNELS_LAST[layer.weight.ndim])
        layer.weight = nn.Parameter(weight, requires_grad=False)


def twin(module: Workload) -> Workload:
    """A copy that reads the same memory for its weights, until it converts them."""
    shared = {id(each): nn.Parameter(each.data, requires_grad=False) for each in module.parameters()}
    return copy.deepcopy(module, shared)


def bind(
    module: Callable[..., torch.Tensor], job: Job, part: str, dtype: str | None = None
) -> Callable[[], Any]:
    """A call of `module` on the part's inputs, without gradients as in a pipeline.

    `dtype` is the module's, if that is no longer the job's. The call gives an array on the CPU. On an
    accelerator it waits for the device, and leaves the tensor there.
    """
    inputs = [
        x.to(getattr(torch, dtype or job.dtype)) if x.is_floating_point() else x
        for x in tensors(job.model, part, job.shape, job.dtype)
    ]

    @torch.no_grad()
    def call() -> np.ndarray:
        return module(*inputs).float().numpy()

    if job.on_cpu:
        return call
    device = accelerator.find(job.device)
    inputs = [x.to(device) for x in inputs]

    @torch.no_grad()
    def call_and_wait() -> torch.Tensor:
        with devices.made_current(device):
            output = module(*inputs)
            devices.synchronize(device)
        return output

    return call_and_wait


def dry_run(model: str, part: str, shape: Shape, observer: AbstractContextManager[Any]) -> None:
    """Calls the part under a PyTorch mode, without weights or arithmetic."""
    module = Workload(model, part, shape).to("meta")
    inputs = [x.to("meta") for x in tensors(model, part, shape)]
    # transformers reads a mask's values unless it is fake.
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with fake, sdpa_kernel(SDPBackend.MATH), observer:
        module(*map(fake.from_tensor, inputs))


def count_flops(model: str, part: str, shape: Shape) -> int:
    """Operations in the part's convolutions and matrix products, by their plain definitions."""
    counter = FlopCounterMode(display=False)
    dry_run(model, part, shape, counter)
    return counter.get_total_flops()


def write_reference(job: Job, part: str, folder: Path) -> dict[str, Any]:
    """In float32, on the weights and inputs as the job's dtype rounds them.

    Always on the CPU, so that it shares no fault with an accelerator's libraries.
    """
    job = replace(job, device="cpu")
    np.save(folder / "output.npy", bind(load_part(job, part).float(), job, part, "float32")())
    return {"flops": count_flops(job.model, part, job.shape)}
