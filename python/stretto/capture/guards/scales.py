"""Python numbers that reach the graph as inputs, so that one recording serves all their values.

While a `forward` is recorded, a `Scale` stands in for each. Its product with a tensor becomes a node. Any
other use is a question about the number, and the recording holds for numbers that give the same answers.
"""

import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from stretto.capture.guards.keys import constant_token
from stretto.capture.guards.writes import Writes
from stretto.capture.lowering.registry import map_arguments

_NUMBERS = frozenset({int, float, np.float64, np.float32})
_SLOT_NAMES = ("scaling", "scale")
_PRODUCTS = frozenset({"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"})
# PyTorch multiplies these by the float32 that is nearest to a Python number.
_FLOAT32_ARITHMETIC = (torch.float32, torch.float16, torch.bfloat16)


class Slot(NamedTuple):
    """Where a module keeps a scale."""

    holder: Any  # a dict or a list
    key: Any
    skipped_at_zero: bool = False  # the module tests for zero only in order to leave out the term


class Question(NamedTuple):
    position: int
    comparison: Callable[[Any, Any], Any] | None = None  # None asks for the number itself
    operand: float = 0

    def answer(self, values: Sequence[Any]) -> Hashable:
        value = values[self.position]
        if self.comparison is not None:
            return bool(self.comparison(value, self.operand))
        return constant_token(value) or repr(float(value))


def is_number(value: Any) -> bool:
    """peft turns its numbers into tensors for a hot swap, and back at the next `set_adapters`."""
    if type(value) is torch.Tensor:
        return value.dim() == 0 and value.dtype is torch.float32 and value.is_cpu and not value.requires_grad
    return type(value) in _NUMBERS


class Scale:
    """Not a subclass of float, whose value C code would read unnoticed."""

    __slots__ = ("_owner", "_position", "_skipped_at_zero", "_value")

    def __init__(self, value: Any, skipped_at_zero: bool = False) -> None:
        self._value = value
        self._skipped_at_zero = skipped_at_zero
        self._owner: Scales | None = None
        self._position = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(function, args, kwargs or {}, lambda f, args, kwargs: f(*args, **kwargs))

    def __mul__(self: Any, other: Any) -> Any:
        return other * self if torch.is_tensor(other) else self._read() * other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._read(), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _is_live(self) -> bool:
        return self._owner is not None and self._owner.thread == threading.get_ident()

    def _as_factor_of(self, tensor: Any) -> torch.Tensor | None:
        if self._owner is None or not self._is_live() or not isinstance(tensor, torch.Tensor):
            return None
        # A float32 scalar would promote a narrower one, which a Python number does not.
        if tensor.dtype is torch.float32 or (tensor.dtype in _FLOAT32_ARITHMETIC and tensor.dim() > 0):
            return self._owner.leaves[self._position]
        return None

    def _read(self) -> Any:
        if self._owner is not None:
            self._owner.questions[Question(self._position)] = None
        return self._value

    def _compare(self, comparison: Callable[[Any, Any], Any], other: Any) -> Any:
        if self._owner is None or not self._is_live() or type(other) not in (int, float):
            return comparison(self._read(), other)
        if self._skipped_at_zero and other == 0 and comparison in (operator.eq, operator.ne):
            return comparison is operator.ne
        self._owner.questions[Question(self._position, comparison, other)] = None
        return comparison(self._value, other)


def apply(function: Any, args: Any, kwargs: Any, call: Callable[[Any, Any, Any], Any]) -> Any:
    """Has `call` run one of PyTorch's functions, with tensors or numbers for the stand-ins."""
    if getattr(function, "__name__", "") in _PRODUCTS and len(args) == 2 and not kwargs:
        tensor, scale = args
        if type(scale) is Scale and (factor := scale._as_factor_of(tensor)) is not None:
            product = call(function, (tensor, factor), {})
            # Zero times an infinity is not the nothing that eager adds.
            return product.masked_fill_(factor == 0, 0) if scale._skipped_at_zero else product
    return call(function, *map_arguments(_plain, (args, kwargs)))


def _plain(item: Any) -> Any:
    return item._read() if type(item) is Scale else item


def _complete_the_number_protocol() -> None:
    def define(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
        def method(self: Scale, *others: Any) -> Any:
            return function(*others, self._read()) if reflected else function(self._read(), *others)

        setattr(Scale, f"__{name}__", method)

    for name in ("add", "sub", "truediv", "floordiv", "mod", "pow"):
        define(name, getattr(operator, name))
        define(f"r{name}", getattr(operator, name), reflected=True)
    define("rmul", operator.mul, reflected=True)
    for function in (operator.neg, operator.pos, abs, float, int, round, hash, repr, str, format):
        define(function.__name__, function)
    for test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        setattr(Scale, f"__{test.__name__}__", lambda self, other, test=test: self._compare(test, other))


_complete_the_number_protocol()


def mark(value: Any) -> Any:
    """An argument with stand-ins for its numbers: itself, or the items of a list or tuple."""
    if type(value) in (list, tuple):
        return type(value)(map(mark, value))
    return Scale(value) if is_number(value) else value


def stack(items: Any) -> torch.Tensor | None:
    """What `torch.tensor(items)` gives, if they are all live scales, or one."""
    if type(items) is Scale and isinstance(items._value, float):
        return None if (single := stack([items])) is None else single[0]
    if type(items) not in (list, tuple) or not items or torch.get_default_dtype() is not torch.float32:
        return None
    if not all(type(item) is Scale and item._is_live() for item in items):
        return None
    return torch.stack([item._owner.leaves[item._position] for item in items])


class Scales:
    """Those of one call: the numbers in the module's slots, then the stand-ins among the arguments."""

    def __init__(
        self, slots: Sequence[Slot] = (), held: Sequence[Any] = (), given: Sequence[Scale] = ()
    ) -> None:
        self.values = [*held, *(scale._value for scale in given)]
        self.leaves = [*torch.tensor(self.values, dtype=torch.float32, device="cpu")] if self.values else []
        self.questions: dict[Question, None] = {}
        self.changed = False  # whether the recorded code put another number into a slot
        self.thread: int | None = None  # the one that is recording
        self._slots = slots
        self._given = given

    @contextmanager
    def standing_in(self, writes: Writes) -> Iterator[None]:
        originals = [holder[key] for holder, key, _ in self._slots]
        held = [Scale(v, slot.skipped_at_zero) for slot, v in zip(self._slots, self.values, strict=False)]
        everyone = [*held, *self._given]
        try:
            self.thread = threading.get_ident()
            for position, scale in enumerate(everyone):
                scale._owner, scale._position = self, position
            for (holder, key, _), scale in zip(self._slots, held, strict=True):
                holder[key] = scale
            yield
        finally:
            for (holder, key, _), scale, original in zip(self._slots, held, originals, strict=True):
                with suppress(LookupError):  # a removed entry is the snapshot's to notice
                    if (now := holder[key]) is not scale:
                        if not writes.covers_container(holder, _SLOT_NAMES):
                            continue  # another thread has set a new scale
                        self.changed |= constant_token(now) != constant_token(scale._read())
                    holder[key] = original
            for scale in everyone:
                scale._owner = None
            self.thread = None
