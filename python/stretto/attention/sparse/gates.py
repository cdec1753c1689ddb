"""The gates of a model that was trained with video sparse attention, which diffusers does not load."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from stretto.integrations import denoisers, pipelines
from stretto.integrations.denoisers import GATE

Target = TypeVar("Target")


def load_gates(target: Target, source: str | os.PathLike[str] | Mapping[str, Tensor] | None = None) -> Target:
    """Gives a video transformer the `to_gate_compress` layers of a checkpoint, and returns `target`.

    Args:
        target: a transformer, or a pipeline, which stands for all of its own.
        source: a state dict, a .safetensors file, or the folder of a transformer or a pipeline. By default,
            the folder from which each transformer was loaded.
    """
    if source is not None and not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"source must be a path or a state dict; got {type(source).__name__}")
    models = _video_models(target)
    is_pipeline_folder = isinstance(source, str | os.PathLike) and Path(source, "model_index.json").is_file()
    if len(models) > 1 and source is not None and not is_pipeline_folder:
        raise ValueError(f"source must be a pipeline's folder, to serve all of {', '.join(models)}")
    gates = []
    for name, model in models.items():
        own = Path(source, name) if is_pipeline_folder else source  # type: ignore[arg-type]
        if own is None and (own := _home(model)) is None:
            raise ValueError(f"source is needed, since {name} was not loaded from a folder of its own")
        gates += _build(model, own if isinstance(own, Mapping) else _read(Path(own)))
    for block, attention, owner, gate in gates:
        for each in (block, attention):
            each._modules.pop(GATE, None)
        owner.add_module(GATE, gate)
    return target


def left_behind(model: Any) -> bool:
    """Whether it is a video transformer that has no gates, though the folder that it came from does."""
    if not getattr(denoisers.architecture_of(model), "is_video", False):
        return False
    if (home := _home(model)) is None or any(path.endswith(GATE) for path, _ in model.named_modules()):
        return False
    try:
        return any(_gates_by_file(home))
    except (ValueError, ImportError):
        return False


def _video_models(target: object) -> dict[str, nn.Module]:
    parts = pipelines.modules_of(target) if pipelines.is_pipeline(target) else {"transformer": target}
    kinds = {name: denoisers.architecture_of(m) for name, m in parts.items() if isinstance(m, nn.Module)}
    models: Any = {name: parts[name] for name, kind in kinds.items() if kind and kind.is_video}
    if not models:
        raise TypeError(
            f"target must be one of {denoisers.known_models(True)}, or a pipeline that has one; "
            f"got {type(target).__name__}"
        )
    return models  # type: ignore[no-any-return]


def _home(model: Any) -> Path | None:
    folder = model.config.get("_name_or_path")
    return Path(folder) if folder and os.path.isfile(os.path.join(folder, "config.json")) else None


def _files(path: Path) -> list[Path]:
    """Of a folder that has several variants, the plain one, or else the first."""
    if not path.is_dir():
        return [path]
    indices = sorted(path.glob("*.safetensors.index*.json"), key=lambda each: (len(each.name), each.name))
    if not indices:
        return sorted(path.glob("*.safetensors"), key=lambda each: (len(each.name), each.name))
    shards = json.loads(indices[0].read_bytes())["weight_map"]
    return sorted({path / Path(shard).name for key, shard in shards.items() if f".{GATE}." in key})


def _gates_by_file(path: Path) -> Iterator[tuple[Any, list[str]]]:
    from safetensors import SafetensorError, safe_open

    try:
        for file in _files(path):
            with safe_open(file, "pt") as tensors:
                if keys := [key for key in tensors.keys() if f".{GATE}." in key]:  # noqa: SIM118
                    yield tensors, keys
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"source must hold .safetensors weights; reading {str(path)!r} gave: {error}"
        ) from None


def _read(path: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for tensors, keys in _gates_by_file(path):
        weights |= {key: tensors.get_tensor(key) for key in keys if key not in weights}
    return weights


def _build(model: Any, weights: Mapping[str, Tensor]) -> list[tuple[Any, Any, nn.Module, nn.Linear]]:
    """For each gate: its block and attention layer, the one of those that is to hold it, and itself."""
    rest = {key: tensor for key, tensor in weights.items() if f".{GATE}." in key}
    if not rest:
        raise ValueError(f"source must have weights named {GATE}; it has none, so use the model as it is")
    architecture = denoisers.architecture_of(model)
    assert architecture is not None
    gates = []
    for layer in denoisers.layers_of(model, architecture):
        path, attention = layer.attentions[0]
        owners = {f"{layer.path}.{GATE}": layer.block, f"{path}.{GATE}": attention}
        name = next((name for name in owners if f"{name}.weight" in rest), None)
        if name is None:
            raise ValueError(f"source must have a gate for every block; it has no {layer.path}.{GATE}.weight")
        like: Any = attention.to_q
        gate = nn.Linear(like.in_features, like.out_features, f"{name}.bias" in rest, device="meta")
        # Offloaded weights are placeholders, and quantised ones integers.
        device = "cpu" if like.weight.is_meta else like.weight.device
        dtype = like.weight.dtype if like.weight.dtype.itemsize > 1 else model.dtype
        for part, blank in list(gate.named_parameters()):
            tensor = rest.pop(f"{name}.{part}")
            if (
                not isinstance(tensor, Tensor)
                or tensor.shape != blank.shape
                or not tensor.is_floating_point()
            ):
                got = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
                raise ValueError(f"{name}.{part} must be floats of shape {list(blank.shape)}; got {got}")
            values = tensor.detach().to(device, dtype, copy=True)
            setattr(gate, part, nn.Parameter(values, like.weight.requires_grad))
        gates.append((layer.block, attention, owners[name], gate.train(attention.training)))
    if rest:
        raise ValueError(f"source must be for this model, which has no place for {min(rest)}")
    return gates
