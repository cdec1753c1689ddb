"""Turns views and in-place writes into values that are written once.

Tensors that share memory form a tree. Its root holds the current value of all that memory, and each other
member is a step away from its parent. A write travels up to the root through the steps' inverses; a read
applies the steps again if the root has changed since.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from stretto.capture.exceptions import GraphBreak
from stretto.capture.lowering.builder import Builder, Shape, Spec, Value

MAX_COPIES = 32


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def may_overlap_itself(self) -> bool:
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < span:
                return 0 not in self.shape
            span += (size - 1) * stride
        return False

    def overlaps(self, other: "Geometry") -> bool:
        if self.end <= other.offset or other.end <= self.offset:
            return False
        marks = torch.zeros(max(self.end, other.end), dtype=torch.bool, device="cpu")
        marks.as_strided(*self).fill_(True)
        return bool(marks.as_strided(*other).any())


class Step(Protocol):
    def apply(self, g: Builder, parent: Value) -> Value: ...

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        """The value of the parent once this view of it holds `part`."""


@dataclass
class Reshape:
    shape: Shape

    def apply(self, g: Builder, parent: Value) -> Value:
        return g.reshape(parent, self.shape)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        return g.reshape(part, parent.shape)


class AsReal:
    def apply(self, g: Builder, parent: Value) -> Value:
        return g.as_real(parent)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        return g.as_complex(part)


class AsComplex:
    def apply(self, g: Builder, parent: Value) -> Value:
        return g.as_complex(parent)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        return g.as_real(part)


@dataclass
class Permute:
    order: list[int]

    def apply(self, g: Builder, parent: Value) -> Value:
        return g.permute(parent, self.order)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        return g.permute(part, [self.order.index(d) for d in range(parent.rank)])


@dataclass
class Slice:
    dim: int
    start: int
    length: int
    step: int = 1

    def apply(self, g: Builder, parent: Value) -> Value:
        return g.slice(parent, self.dim, self.start, self.length, self.step)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        dim, start, step, shape = self.dim, self.start, self.step, parent.shape
        if self.length == shape[dim]:
            return part
        if self.length == 0:
            return parent
        if step == 1 or self.length == 1:
            return g.overwrite(parent, dim, start, part)
        last = start + (self.length - 1) * step
        head, tail = shape[:dim], shape[dim + 1 :]
        if self.length * step == shape[dim] and start < step:
            # One element of every group, as where rotary embeddings write the even channels.
            groups = g.reshape(parent, (*head, self.length, step, *tail))
            column = g.reshape(part, (*head, self.length, 1, *tail))
            return g.reshape(Slice(dim + 1, start, 1).put_back(g, groups, column), shape)
        # Pair each new element but the last with the old ones that follow it.
        count = self.length - 1
        old = g.reshape(g.slice(parent, dim, start, count * step), (*head, count, step, *tail))
        new = g.reshape(g.slice(part, dim, 0, count), (*head, count, 1, *tail))
        woven = g.concat([new, g.slice(old, dim + 1, 1, step - 1)], dim + 1)
        middle = [g.reshape(woven, (*head, count * step, *tail)), g.slice(part, dim, count, 1)]
        before = [g.slice(parent, dim, 0, start)] if start else []
        after = [g.slice(parent, dim, last + 1, shape[dim] - last - 1)] if last + 1 < shape[dim] else []
        return g.concat([*before, *middle, *after], dim)


@dataclass
class Expand:
    shape: Shape

    def apply(self, g: Builder, parent: Value) -> Value:
        return g.expand(parent, self.shape)

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        if math.prod(parent.shape) != math.prod(self.shape):
            raise GraphBreak("it writes to a broadcast view")
        return g.reshape(part, parent.shape)


@dataclass
class OpaqueView:
    """A view that the IR lacks, such as a diagonal. PyTorch copies it out, so it can only be read."""

    name: str
    result: Spec
    closure: Callable[[torch.Tensor], torch.Tensor]

    def apply(self, g: Builder, parent: Value) -> Value:
        return g.node("opaque", [parent], self.result, self.closure, reason=f"no kernel for {self.name}")

    def put_back(self, g: Builder, parent: Value, part: Value) -> Value:
        raise GraphBreak(f"it writes through {self.name}")


@dataclass(eq=False)
class Memory:
    """The storage behind a tree of aliases."""

    value: Value
    geometry: Geometry
    leaf: int | None = None  # the position of the argument or weight that owns it
    copies: int = 0

    def count_copy(self) -> None:
        """Of all of it, for the sake of a write that in eager may touch a small part."""
        self.copies += 1
        if self.copies > MAX_COPIES:
            raise GraphBreak("it writes to one tensor many times, in a way that would copy it each time")


class Alias:
    def __init__(self, memory: Memory, parent: "Alias | None" = None, step: Step | None = None) -> None:
        self.memory = memory
        self._link = (parent, step) if parent and step else None
        self._value = memory.value
        self._read_from = None if self._link else memory.value  # the root's value when ours was derived

    def then(self, step: Step) -> "Alias":
        return Alias(self.memory, self, step)

    def read(self, g: Builder) -> Value:
        stale = []
        alias = self
        while alias._link and alias._read_from is not self.memory.value:
            stale.append((alias, alias._link[1]))
            alias = alias._link[0]
        value = alias._value if alias._link else self.memory.value
        for alias, step in reversed(stale):
            value = alias._value = step.apply(g, value)
            alias._read_from = self.memory.value
        return value

    def write(self, g: Builder, value: Value) -> None:
        written = []
        alias = self
        while alias._link:
            written.append((alias, value))
            alias, step = alias._link
            value = step.put_back(g, alias.read(g), value)
        self.memory.value = value
        for alias, part in written:
            alias._value, alias._read_from = part, value
