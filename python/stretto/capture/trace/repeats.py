"""Records a call like an earlier one by copying that one's nodes.

Models repeat their layers, so most calls are repeats, and this skips PyTorch's dispatcher and the lowering.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from stretto.base import devices
from stretto.base.layout import Layout
from stretto.capture.guards.keys import constant_token
from stretto.capture.lowering.aliases import Alias, Geometry, Memory, OpaqueView, Step
from stretto.capture.lowering.builder import Value
from stretto.capture.trace.importer import Importer, Tracked

# These depend on nothing that a key lacks, and have no effect that the importer does not see.
_NAMES = """
    linear conv1d conv2d conv3d matmul bmm baddbmm scaled_dot_product_attention softmax dropout pad
    layer_norm group_norm rms_norm normalize mean sum add sub mul div neg pow sqrt rsqrt clamp clip
    silu gelu relu sigmoid tanh __radd__ __rsub__ __rmul__ __rdiv__ __pow__
    to float type_as contiguous clone cat stack repeat_interleave
    view reshape flatten unflatten squeeze unsqueeze transpose permute expand chunk split unbind __getitem__
"""
REPEATABLE = frozenset(
    getattr(space, name)
    for space in (torch, torch.Tensor, functional)
    for name in _NAMES.split()
    if callable(getattr(space, name, None))
)


class _Unrepeatable(Exception):
    pass


class _Result(NamedTuple):
    """One tensor that a call returned."""

    argument: int | None  # the tensor among the arguments that it is, or is a view of
    memory: tuple[Value, Geometry] | None  # or else the new memory that it lies in
    steps: list[Step] | None  # from either of those; None for the argument itself
    layout: Layout
    offset: int  # from that of the argument


class _Script(NamedTuple):
    inputs: list[int | None]  # the values of the call's tensors
    nodes: list[tuple[str, Sequence[int], tuple[Any, ...], list[int]]]  # operation, inputs, the rest, results
    results: list[_Result]
    is_tuple: bool


class _Tap:
    """Stands in for the graph, and notes the nodes that it is given."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.add_input = graph.add_input  # a constant, which repeats share
        self.nodes: list[Any] = []

    def add_node(self, op: str, inputs: Sequence[int], *rest: Any) -> list[int]:
        results: list[int] = self.graph.add_node(op, inputs, *rest)
        self.nodes.append((op, inputs, rest[:-1], results))  # all but the scope
        return results


class Repeats:
    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._scripts: dict[Hashable, _Script | None] = {}

    def call(self, function: Any, args: Any, kwargs: Any, scope: str) -> Any:
        tensors: list[Tracked] = []
        try:
            key = (
                function,
                self._describe(args, tensors),
                (*kwargs, self._describe(kwargs.values(), tensors)) if kwargs else None,
                devices.describe_autocast(),
                torch.get_default_dtype(),
            )
        except _Unrepeatable:
            return function(*args, **kwargs)
        if script := self._scripts.get(key):
            if (result := self._repeat(script, tensors, scope)) is not None:
                return result
        elif key not in self._scripts:
            result, self._scripts[key] = self._learn(function, args, kwargs, tensors, scope)
            return result
        return function(*args, **kwargs)

    def _describe(self, items: Any, tensors: list[Tracked]) -> Hashable:
        parts: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is int or item is None:
                parts.append(item)
            elif (tracked := self._importer.tracked(item)) is not None:
                memory = tracked.alias.memory
                # What follows from a constant is folded, and a write can make part of a tensor constant.
                if memory.value.constant is not None or memory in self._importer.written:
                    raise _Unrepeatable
                tensors.append(tracked)
                parts.append(tracked.layout)
            elif kind is tuple or kind is list:
                parts.append((kind, self._describe(item, tensors)))
            elif kind is slice:
                parts.append((kind, self._describe((item.start, item.stop, item.step), tensors)))
            elif (token := constant_token(item)) is not None:
                parts.append(token)
            else:
                raise _Unrepeatable
        return tuple(parts)

    def _learn(
        self, function: Any, args: Any, kwargs: Any, tensors: list[Tracked], scope: str
    ) -> tuple[Any, _Script | None]:
        importer, g = self._importer, self._importer.g
        g.origin, g.scope = "", scope
        inputs = [tracked.alias.read(g).id for tracked in tensors]
        tap, draws = _Tap(g.graph), importer.draws
        g.graph = tap  # type: ignore[assignment]
        try:
            result = function(*args, **kwargs)
            if (made := importer.tracked(result)) is not None:  # circular padding fills it piece by piece
                made.alias.memory.value = g.settled(made.alias.memory.value)
        finally:
            g.graph = tap.graph
        memories = {tracked.alias.memory for tracked in tensors}
        # Where two arguments share memory, a view would not tell which of them it came from.
        if (
            importer.draws != draws
            or not memories.isdisjoint(importer.written)
            or len(memories) < len(tensors)
        ):
            return result, None
        is_tuple = type(result) is tuple
        try:
            results = [self._trace_back(each, tensors) for each in (result if is_tuple else [result])]
        except _Unrepeatable:
            return result, None
        if len(set(inputs)) < len(inputs) or (is_tuple and any(each.memory for each in results)):
            return result, None
        return result, _Script(inputs, tap.nodes, results, is_tuple)

    def _trace_back(self, result: Any, tensors: list[Tracked]) -> _Result:
        tracked = self._importer.tracked(result)
        if tracked is None:
            raise _Unrepeatable
        alias = tracked.alias
        argument = next((i for i, t in enumerate(tensors) if t.alias.memory is alias.memory), None)
        source = None if argument is None else tensors[argument]
        if source is not None and alias is source.alias:
            return _Result(argument, None, None, tracked.layout, 0)
        steps: list[Step] = []
        while alias._link and (source is None or alias is not source.alias):
            alias, step = alias._link
            if isinstance(step, OpaqueView):
                raise _Unrepeatable
            steps.insert(0, step)
        if source is None:
            memory = (alias.memory.value, alias.memory.geometry)
            return _Result(None, memory, steps, tracked.layout, tracked.offset)
        return _Result(argument, None, steps, tracked.layout, tracked.offset - source.offset)

    def _repeat(self, script: _Script, tensors: list[Tracked], scope: str) -> Any:
        g = self._importer.g
        values: dict[int | None, Any] = {}
        if script.nodes or script.results[0].memory:
            g.scope = scope
            for old, tracked in zip(script.inputs, tensors, strict=True):
                values[old] = tracked.alias.read(g).id
            if len(set(values.values())) < len(values):  # a node lists each of its inputs once
                return None
            for op, inputs, rest, results in script.nodes:
                made = g.graph.add_node(op, [values.get(each, each) for each in inputs], *rest, scope)  # type: ignore[call-arg]
                values.update(zip(results, made, strict=True))
        if script.is_tuple:
            return tuple(self._make(each, tensors, values) for each in script.results)
        return self._make(script.results[0], tensors, values)

    def _make(self, result: _Result, tensors: list[Tracked], values: dict[int | None, Any]) -> torch.Tensor:
        argument, memory, steps, layout, offset = result
        if memory is None:
            assert argument is not None
            source = tensors[argument]
            if steps is None:
                return source.tensor
            alias, offset = source.alias, source.offset + offset
        else:
            value, geometry = memory
            if value.constant is None:
                value = Value(value.shape, value.dtype, values.get(value.id, value.id))
            alias = Alias(Memory(value, geometry))
        for step in steps or ():
            alias = alias.then(step)
        return self._importer.new_fake(layout, offset, alias)
