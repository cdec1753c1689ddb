"""The layers that peft puts around those of a model."""

from collections.abc import Hashable
from typing import Any

from torch import nn


def is_adapted_layer(module: nn.Module) -> bool:
    return type(vars(module).get("scaling")) is dict and type(module).__module__.startswith("peft.")


def scale_slots(layer: Any) -> list[tuple[Any, Any]]:
    return [(layer.scaling, adapter) for adapter in layer.scaling]


def describe_adapters(layer: nn.Module) -> Hashable:
    """What loading, choosing, disabling and fusing adapters change, other than weights and scales."""
    state = vars(layer)
    active = state.get("_active_adapter", ())
    return (
        *([active] if isinstance(active, str) else active),
        state.get("_disable_adapters"),
        *state.get("merged_adapters", ()),
        *state.get("lora_alpha", {}).items(),
    )
