"""What the schema and the dispatcher say about an operator."""

import functools
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey

from stretto.capture.lowering import RULES, VIEWS

# A failed capture can leave PyTorch's random generators unusable, so only these are tried. Others may check
# values on the host, as `one_hot` and `linalg` do.
_PLAIN_TAGS = frozenset({torch.Tag.pointwise, torch.Tag.core})
_PLAIN_PREFIXES = ("upsample_", "_upsample_", "adaptive_", "scaled_dot_product")
_PLAIN_NAMES = frozenset({"arange", "roll", "tril", "triu", "polar"})
_WAITING_PREFIXES = ("index_put", "masked_")  # for a mask's count, or a value


class Traits(NamedTuple):
    name: str
    rule: Any  # its lowering, or None
    view: Any  # its steps, if it is a view that the IR has, or None
    written: tuple[int, ...]  # the positions of the arguments that it changes
    functional: Any  # for an operator that works in place, its twin that does not, or None
    is_composite: bool
    is_random: bool
    changes_metadata: bool
    never_waits: bool  # for its device, so that a graph of the device's can hold it


def _functional_twin(op: Any, name: str) -> Any:
    """Found by its arguments, since overload names differ: pow_.Scalar goes with pow.Tensor_Scalar."""

    def signature(overload: Any) -> list[str]:
        return [str(argument.type) for argument in overload._schema.arguments]

    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    twin = next((o for o in overloads if signature(o) == signature(op) and not o._schema.is_mutable), None)
    # TorchScript adds overloads that the dispatcher lacks.
    return twin if twin is not None and torch._C._dispatch_has_kernel(twin.name()) else None


@functools.cache
def traits_of(op: Any) -> Traits:
    name, overload = op.overloadpacket.__name__, op._overloadname
    is_aten = op.namespace == "aten"
    arguments = op._schema.arguments
    written = tuple(i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
    changes_metadata = torch.Tag.inplace_view in op.tags
    functional = None
    if is_aten and written == (0,) and name.endswith("_"):
        functional = _functional_twin(op, name[:-1])

    def look_up(table: dict[str, Any], key: str) -> Any:
        return table.get(f"{key}.{overload}", table.get(key)) if is_aten else None

    def has_kernel(key: DispatchKey) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    is_plain = not _PLAIN_TAGS.isdisjoint(op.tags) or name in _PLAIN_NAMES or name.startswith(_PLAIN_PREFIXES)
    return Traits(
        name=name,
        rule=None if written else look_up(RULES, name),
        view=look_up(VIEWS, name.removesuffix("_") if changes_metadata else name),
        written=written,
        functional=functional,
        is_composite=has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        changes_metadata=changes_metadata,
        never_waits=is_aten and is_plain and not name.startswith(_WAITING_PREFIXES),
    )


@functools.cache
def is_autocast(op: Any, device_type: str) -> bool:
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)  # type: ignore[arg-type]
