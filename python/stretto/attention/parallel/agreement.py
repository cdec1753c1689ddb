"""Makes sure that all ranks are about to compute the same call, before any depends on another."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stretto.attention.parallel.ranks import Ranks, bytes_of
from stretto.integrations import hooks, peft

# Unlike processors round differently, so what an encoder or a scheduler computed may differ by this much in
# any one row. Another word in a prompt changes some row by far more.
_TOLERANCE = 0.02
_EXACT_ELEMENTS = 64  # smaller tensors hold settings
_SAMPLED_ELEMENTS = 64
_LONGEST_SHOWN = 200
_ADVICE = "Give every rank the same seed, prompt, size, settings and weights"
_VALUES = "the values of "


def require_same(ranks: Ranks, facts: Mapping[str, Any], device: torch.device) -> None:
    """Raises on every rank, or on none."""
    _compare(ranks.share(facts, device))


def agree_on_call(
    ranks: Ranks, facts: Mapping[str, Any], arguments: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """The first rank's arguments, from which those of the others may differ by rounding alone."""
    places, structure = pytree.tree_flatten_with_path(arguments)
    leaves = {f"{path[0].key}{pytree.keystr(path[1:])}": leaf for path, leaf in places}  # type: ignore[attr-defined]
    own = {**facts, **{name: _describe(leaf) for name, leaf in leaves.items()}}
    own |= {_VALUES + name: _checksum(leaf) for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
    everyone = ranks.share(own, device)
    _compare([{name: v for name, v in each.items() if not name.startswith(_VALUES)} for each in everyone])
    differing = sorted(name for name in leaves if len({each.get(_VALUES + name) for each in everyone}) > 1)
    for name in differing:
        first = ranks.from_first(leaves[name].to(device)).to(leaves[name].device)
        verdicts = ranks.share(_is_near(name, leaves[name], first), device)
        if not all(verdicts):
            raise ValueError(
                f"the ranks disagree: {name} has other values on rank {verdicts.index(False)} "
                f"than on rank 0. {_ADVICE}"
            )
        leaves[name] = first
    return pytree.tree_unflatten(list(leaves.values()), structure) if differing else arguments


def describe_weights(model: nn.Module) -> int:
    """A checksum of their names, their shapes and the start of each, and of the adapters' scales."""
    notes: list[Any] = []
    samples: dict[torch.device, list[Tensor]] = {}
    members = list(model.named_modules())
    has_values = not any(hooks.parks_on_disk(module) for _, module in members)
    for path, module in members:
        if peft.is_adapted_layer(module):
            scales = [float(holder[key]) for holder, key in peft.scale_slots(module)]
            notes.append((peft.describe_adapters(module), scales))
        for name, weight in module._parameters.items():
            if weight is None:
                continue
            notes.append((path, name, weight.dtype, *weight.shape))
            if has_values and type(weight) is nn.Parameter and not weight.is_meta and weight.numel():
                row = weight.detach()[(0,) * (weight.dim() - 1)].reshape(-1)
                samples.setdefault(weight.device, []).append(row[:_SAMPLED_ELEMENTS].float())
    return zlib.crc32(repr((notes, [_checksum(torch.cat(rows)) for rows in samples.values()])).encode())


def describe_setting(value: Any) -> str:
    return f"{_describe(value)} with checksum {_checksum(value)}" if isinstance(value, Tensor) else str(value)


def _compare(everyone: list[Mapping[str, Any]]) -> None:
    for name in dict.fromkeys(name for each in everyone for name in each):
        values = [each.get(name, "missing") for each in everyone]
        if (rank := next((i for i, value in enumerate(values) if value != values[0]), None)) is not None:
            first, other = (str(value)[:_LONGEST_SHOWN] for value in (values[0], values[rank]))
            raise ValueError(
                f"the ranks disagree on {name}: {first} on rank 0, but {other} on rank {rank}. {_ADVICE}"
            )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return repr(value) if value is None or isinstance(value, int | float | str) else type(value).__name__


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor.detach().resolve_conj().cpu().contiguous()).numpy().data)


def _is_near(name: str, own: Tensor, first: Tensor) -> bool:
    if not own.is_floating_point() or own.numel() <= _EXACT_ELEMENTS or "timestep" in name:
        return _checksum(own) == _checksum(first)
    own, first = own.detach().float(), first.float()
    sizes = first.norm(dim=-1)
    return bool(((own - first).norm(dim=-1) <= _TOLERANCE * sizes.clamp(min=sizes.mean())).all())
