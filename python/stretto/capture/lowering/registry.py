"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from stretto.capture.lowering.builder import Builder, Closure, Spec, Value

# A rule takes a Call, then the operator's arguments with Values for tensors. It returns the result's Value,
# or a list if there are several results, or raises Unsupported before it adds a node.
Rule = TypeVar("Rule", bound=Callable[..., Value | list[Value]])
RULES: dict[str, Callable[..., Value | list[Value]]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for ATen operators, each named "op" (all its overloads) or "op.overload"."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to every item of an operator's arguments or results."""
    if isinstance(value, list | tuple) and not isinstance(value, _Hole):
        items = [map_arguments(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_arguments(change, item) for name, item in value.items()}
    return change(value)


class _Hole(NamedTuple):
    position: int


@dataclass
class Call:
    g: Builder
    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Spec]

    @property
    def result(self) -> Spec:
        return self.results[0]

    def bind(self) -> tuple[list[Value], Closure]:
        """The distinct tensor arguments, and the operator as a function of those alone."""
        inputs: list[Value] = []

        def punch(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            if item not in inputs:
                inputs.append(item)
            return _Hole(inputs.index(item))

        op, template = self.op, map_arguments(punch, (self.args, self.kwargs))

        def closure(*tensors: torch.Tensor, **overrides: Any) -> Any:
            args, kwargs = map_arguments(
                lambda x: tensors[x.position] if isinstance(x, _Hole) else x, template
            )
            return op(*args, **{**kwargs, **overrides})

        return inputs, closure


def require_one_dtype(*values: Value | None) -> None:
    """Fake tensors accept mixtures that real kernels reject. Raising sends the call to the real kernel."""
    dtypes = {value.dtype for value in values if value is not None}
    if len(dtypes) > 1:
        raise TypeError(f"its operands mix {' and '.join(sorted(map(str, dtypes)))}")
