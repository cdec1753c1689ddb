"""Sends the products of an attention processor that runs in Python to the CPU's kernels, one by one."""

import weakref
from typing import Any

import torch

from stretto.base.stats import Stats
from stretto.capture.cache import MAX_RECORDINGS
from stretto.capture.functions import CompiledFunction, Declined
from stretto.capture.lowering.builder import as_tensors
from stretto.capture.replay.options import Options
from stretto.capture.trace import thread_state
from stretto.capture.trace.modes import unpatched

_PRODUCTS = frozenset({torch.nn.functional.scaled_dot_product_attention, torch.bmm, torch.baddbmm})

# The layers of one component share their recordings, which go when it is restored.
_compiled: "weakref.WeakKeyDictionary[Stats, dict[Any, CompiledFunction]]" = weakref.WeakKeyDictionary()


class Routing(thread_state.OwnMode):
    def __init__(self, options: Options, stats: Stats) -> None:
        self._options = options
        self._stats = stats

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        function = unpatched(function)
        if function in _PRODUCTS and "out" not in kwargs:
            values = [*args, *kwargs.values()]
            if all(
                t.is_cpu and not (t.requires_grad and torch.is_grad_enabled()) for t in as_tensors(values)
            ):
                try:
                    compiled = self._compile(function, len(args), tuple(kwargs))
                    return compiled.replay(values, self._options, self._stats)
                except Declined:
                    pass
        return function(*args, **kwargs)

    def _compile(self, function: Any, positional: int, keywords: tuple[str, ...]) -> CompiledFunction:
        def call(*values: Any) -> Any:
            return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

        known, key = _compiled.setdefault(self._stats, {}), (function, positional, keywords)
        if key not in known:
            names = [*(f"argument {i}" for i in range(positional)), *keywords]
            known[key] = CompiledFunction(call, names, (), MAX_RECORDINGS)
        return known[key]
