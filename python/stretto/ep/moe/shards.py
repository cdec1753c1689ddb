"""Lets each rank run a sharded model at its own pace.

Before each exchange, every rank says which layer it has reached, if any. The earliest layer goes next, and
ranks that are elsewhere lend their experts without sending tokens. A rank that is behind thus catches up, and
from then on all go through the layers together.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from stretto.base.stats import Stats
from stretto.ep import autograd
from stretto.ep.experts import FLOATS
from stretto.ep.moe.layer import Layer
from stretto.ep.moe.ranks import Ranks


class _Request(NamedTuple):
    layer: int
    choices: int = 0
    dtype: int = 0  # in FLOATS
    gradients: int = 0  # a bit for each tensor that needs one

    @property
    def rows(self) -> tuple[int, ...]:
        """Requests that agree on this can share an exchange."""
        return self[:3]


class Shards:
    def __init__(self, ranks: Ranks, layers: list[Layer], stats: Stats) -> None:
        self.ranks = ranks
        self.layers = layers
        self.stats = stats  # for stretto.explain
        self._idle = _Request(len(layers))
        self._lock = threading.RLock()
        self._depth = 0
        self._turn = ranks.own
        self._failure: str | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be copied or pickled: other ranks hold its other experts")

    @staticmethod
    def of(model: nn.Module) -> "Shards":
        if not isinstance(shards := getattr(model, "_stretto_shards", None), Shards):
            raise ValueError(
                "model must come from stretto.ep.parallelize or stretto.ep.from_pretrained; "
                f"this {type(model).__name__} is not sharded"
            )
        return shards

    def install(self, model: Any) -> None:
        for index, layer in enumerate(self.layers):
            layer.module.forward = torch.compiler.disable(partial(self._forward, index))
        for name in ("forward", "generate"):
            if hasattr(model, name):
                setattr(model, name, self.serving()(getattr(model, name)))
        if hasattr(model, "save_pretrained") and self.ranks.count > 1:
            model.save_pretrained = _refuse_to_save
        model._stretto_shards = self

    @contextmanager
    def serving(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
        interrupted = False
        try:
            yield
        except BaseException as error:
            # After an ordinary error, such as a bad prompt, the others still need this rank's experts.
            interrupted = not isinstance(error, Exception) or self._failure is not None
            raise
        finally:
            with self._lock:
                self._depth -= 1
                if self._depth == 0 and not interrupted:
                    with self.exchanging():
                        self._wait_for_turn(self._idle)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """An error in here leaves the ranks out of step for good."""
        with self._lock:
            if self._failure is not None:
                raise RuntimeError(f"this sharded model has lost step with the other ranks: {self._failure}")
            try:
                yield
            except BaseException as error:
                self._failure = f"{type(error).__name__}: {error}"
                raise

    def require_rest(self, caller: str) -> None:
        if self._depth:
            raise RuntimeError(f"{caller} must be called by all ranks, outside stretto.ep.serving")

    def _forward(
        self, index: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        layer = self.layers[index]
        tensors = (hidden_states, top_k_weights, *layer.parameters.values())
        with self._lock:
            choices = layer.admit(hidden_states, top_k_index, top_k_weights)
            needs = [each.requires_grad and torch.is_grad_enabled() for each in tensors]
            gradients = sum(need << bit for bit, need in enumerate(needs))
            request = _Request(index, choices.shape[1], FLOATS.index(hidden_states.dtype), gradients)
            with self.exchanging():
                obstacle = None
                if any(each != request for each in self._wait_for_turn(request)):
                    obstacle = "every rank must make the same calls, with gradients for the same tensors"
                elif layer.placement.has_copies and any(needs[2:]):
                    obstacle = "redundant experts cannot be trained; freeze them, or rebalance without any"
                with torch.set_grad_enabled(gradients != 0 and obstacle is None):
                    out = self._exchange(layer, hidden_states, choices, top_k_weights)
        if gradients and obstacle:
            return _NoBackward.apply(out, f"{layer.name} has no gradient: {obstacle}", *tensors)
        # Checkpointing stops its second forward pass at the last tensor that is saved for backward. This
        # product saves one, so that it never stops inside an exchange.
        return out * out.new_ones(()) if gradients else out

    def _wait_for_turn(self, own: _Request) -> list[_Request]:
        """Serves the other ranks until `own` is next. Returns all ranks' requests at that point."""
        while self.ranks.count > 1:
            requests = [_Request(*each) for each in self.ranks.gather(list(own))]
            first = min(requests)
            if first.rows == own.rows:
                return requests
            layer = self.layers[first.layer]
            x = torch.empty(0, layer.hidden, dtype=FLOATS[first.dtype], device=layer.device)
            choices = x.new_empty(0, first.choices, dtype=torch.int64)
            with torch.no_grad():
                self._exchange(layer, x, choices, choices.float())
        return [own]

    def _exchange(self, layer: Layer, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        slots = layer.placement.route(choices, self._turn)
        self._turn += layer is self.layers[-1]  # so that single tokens also take turns among copies
        if self.ranks.count == 1:
            return layer.run(x, slots, weights, slots.numel()).to(x.dtype)
        buffer, count = self.ranks.buffer, len(layer.placement.experts)
        rows, slots, weights, pairs, handle = autograd.dispatch(
            buffer, x.contiguous(), slots.contiguous(), weights.contiguous(), count
        )
        try:
            sums = layer.run(rows, slots, weights, sum(pairs))
        except BaseException as error:
            self.ranks.give_up(f"its experts failed with {type(error).__name__}: {error}")
            raise
        # Partial sums return in float32 and are rounded once, so the placement hardly shows in the result.
        return autograd.combine(buffer, sums, handle).to(x.dtype)


class _NoBackward(torch.autograd.Function):
    """Forward often runs with gradients on that nobody wants, so only backward may complain."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, complaint: str, *_inputs: Tensor) -> Tensor:
        ctx.complaint = complaint
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError(ctx.complaint)


def _refuse_to_save(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "a sharded model holds only this rank's experts; save each rank's state_dict() instead"
    )
