"""Describes what a `forward` returned or put into its arguments, so that each replay can do the same."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stretto.base.layout import Layout
from stretto.capture.exceptions import GraphBreak
from stretto.capture.guards import purity
from stretto.capture.guards.keys import constant_token
from stretto.capture.guards.snapshot import Snapshot
from stretto.capture.lowering.aliases import Geometry, Memory
from stretto.capture.replay.edits import contents_of, fill
from stretto.capture.trace.importer import Importer
from stretto.integrations import transformers

MAX_NESTING = 64

# Makes one part of the result from the call's output tensors.
Maker = Callable[[Sequence[torch.Tensor]], Any]


class Returned(NamedTuple):
    """A returned tensor: one of the call's leaves or of the graph's outputs, or a view of it."""

    is_leaf: bool
    position: int
    view: Geometry | None


class Outputs:
    """Adds the result's tensors to the graph. Those that share memory in eager share one buffer."""

    def __init__(
        self, result: Any, edited: Sequence[Any], importer: Importer, state: Snapshot, arguments: Snapshot
    ) -> None:
        """`edited` holds the lists and dicts among the arguments that the call has changed."""
        self.buffers: list[Layout] = []  # the graph's outputs
        self._returned: list[Returned] = []
        parser = _Parser(self, importer, state, arguments)
        self._make = parser.parse(result, 0)
        self._edits = [
            (parser.parse(container, 0), [parser.parse(part, 1) for part in contents_of(container)])
            for container in edited
        ]

    def build(self, leaves: Sequence[Any], buffers: Sequence[torch.Tensor]) -> Any:
        """`leaves` holds those of the importer, followed by the `objects` of the call's arguments."""
        tensors = []
        for is_leaf, index, view in self._returned:
            tensor = (leaves if is_leaf else buffers)[index]
            if view is not None:
                tensor = tensor.as_strided(view.shape, view.strides, tensor.storage_offset() + view.offset)
            tensors.append(tensor)
        for container, contents in self._edits:
            fill(container(tensors), [part(tensors) for part in contents])
        return self._make(tensors)


def _is_library_class(value: Any) -> bool:
    return isinstance(value, type) and purity.is_library(value.__module__)


class _Parser:
    def __init__(self, outputs: Outputs, importer: Importer, state: Snapshot, arguments: Snapshot) -> None:
        self._outputs = outputs
        self._importer = importer
        self._state = state
        self._arguments = arguments
        self._tensors: dict[int, int] = {}
        self._buffers: dict[Memory, int] = {}
        self._containers: set[int] = set()

    def parse(self, value: Any, depth: int) -> Maker:
        if depth > MAX_NESTING:
            raise GraphBreak(f"its result is nested more than {MAX_NESTING} deep")
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = len(self._outputs._returned)
                self._outputs._returned.append(self._place(value))
            index = self._tensors[id(value)]
            return lambda tensors: tensors[index]
        if constant_token(value) is not None or isinstance(value, enum.Enum) or _is_library_class(value):
            return lambda _: value
        if (given := self._arguments.index(value)) is not None:
            index = len(self._outputs._returned)
            self._outputs._returned.append(Returned(True, self._importer.leaf_count + given, None))
            return lambda tensors: tensors[index]
        if not isinstance(value, tuple):
            if id(value) in self._containers or value in self._state:
                raise GraphBreak(f"it returns a {type(value).__name__} that is shared with other code")
            self._containers.add(id(value))
        if isinstance(value, tuple | list):
            return self._sequence(value, depth + 1)
        return self._record(value, depth + 1)

    def _sequence(self, value: Any, depth: int) -> Maker:
        kind = type(value)
        named = hasattr(kind, "_make") and not getattr(value, "__dict__", None)
        if not (named or kind in (tuple, list) or kind.__module__ == "torch.return_types"):
            raise GraphBreak(f"it returns a {kind.__name__}, which cannot be rebuilt")
        construct = kind._make if named else kind
        items = [self.parse(item, depth) for item in value]
        return lambda tensors: construct([item(tensors) for item in items])

    def _record(self, value: Any, depth: int) -> Maker:
        """A dict, a plain object, or both as in diffusers. Constructors are skipped: they have run."""
        kind: Any = type(value)
        is_dataclass = dataclasses.is_dataclass(kind)
        if not (is_dataclass or kind in (dict, OrderedDict) or transformers.is_plain_cache(value)):
            raise GraphBreak(f"it returns a {kind.__name__}, which cannot be rebuilt")
        base: Any = next(base for base in (OrderedDict, dict, object) if isinstance(value, base))
        entries = base.items(value) if isinstance(value, dict) else ()
        items = [(self.parse(key, depth), self.parse(item, depth)) for key, item in entries]
        state = dict(getattr(value, "__dict__", {}))
        if is_dataclass and hasattr(kind, "__slots__"):
            state |= {
                f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if hasattr(value, f.name)
            }
        # Output classes hold each field twice, as an item and as an attribute.
        positions = {id(item): position for position, (_, item) in enumerate(entries)}
        mirrors = {name: positions[id(item)] for name, item in state.items() if id(item) in positions}
        attributes = {name: self.parse(item, depth) for name, item in state.items() if name not in mirrors}

        def make(tensors: Sequence[torch.Tensor]) -> Any:
            made = base.__new__(kind)
            pairs = [(key(tensors), item(tensors)) for key, item in items]
            for pair in pairs:
                base.__setitem__(made, *pair)
            for name, position in mirrors.items():
                object.__setattr__(made, name, pairs[position][1])
            for name, attribute in attributes.items():
                object.__setattr__(made, name, attribute(tensors))
            return made

        return make

    def _place(self, tensor: torch.Tensor) -> Returned:
        importer = self._importer
        position = importer.position(tensor)
        if position is not None:
            return Returned(True, position, None)
        memory, geometry = importer.alias(tensor).memory, importer.geometry(tensor)
        if vars(tensor):
            raise GraphBreak("it returns a tensor to which it has given an attribute")
        if memory in importer.borrowed:
            raise GraphBreak("it returns a tensor that shares its memory with a NumPy array")
        if tensor.dtype != memory.value.dtype:
            raise GraphBreak("it returns a view with another dtype")
        if memory.leaf is not None:
            return Returned(True, memory.leaf, geometry)
        if memory in self._buffers:
            return Returned(False, self._buffers[memory], geometry)
        if memory.geometry.may_overlap_itself:
            raise GraphBreak("it returns a tensor whose elements overlap")
        self._buffers[memory] = len(self._outputs.buffers)
        self._outputs.buffers.append(
            Layout(tensor.dtype, memory.geometry.shape, memory.geometry.strides, tensor.device)
        )
        importer.g.output(memory.value, memory.geometry.strides)
        return Returned(False, self._buffers[memory], None if geometry == memory.geometry else geometry)
