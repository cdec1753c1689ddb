"""What is settled for each call of a model: its grid, whether the step is dense, and each rank's tokens."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stretto.attention.config import AttentionConfig
from stretto.attention.parallel import agreement
from stretto.attention.parallel.ranks import Ranks, length, shares
from stretto.attention.parallel.ulysses import take
from stretto.base import pickling
from stretto.base.errors import FallbackError
from stretto.base.layout import Layout
from stretto.base.work import Work
from stretto.capture.replay.override import Call
from stretto.capture.steps import step
from stretto.capture.trace import thread_state
from stretto.integrations import denoisers, hooks, pipelines
from stretto.integrations.denoisers import Architecture, Cut, Grid, Layer

_GRADIENTS = "gradients are needed"
# The settings of a pipeline's call that its model is not told.
_PIPELINE_FACTS = {"_num_timesteps": "the number of steps", "_guidance_scale": "guidance_scale"}


@dataclass(frozen=True)
class Settings(pickling.ByFields):
    KIND = "attention settings"

    config: AttentionConfig | None
    lossy: bool
    needs_grid: bool
    ranks: Ranks | None
    exchange: str | None  # "ulysses", "ring", or None to choose for each layer

    @property
    def concerns_layers(self) -> bool:
        return self.lossy or self.needs_grid or self.ranks is not None


@dataclass
class CallState:
    settings: Settings
    model: nn.Module
    is_dense: bool = False
    architecture: Architecture | None = None  # the rest needs one
    grid: Grid | None = None
    tokens: int = 0  # of the picture
    spans: list[slice] | None = None  # of those, for each rank; None if this one has them all
    layers: list[Layer] = field(default_factory=list)
    blocks: dict[int, Layer] = field(default_factory=dict)  # by id
    attentions: dict[int, tuple[int, Layer]] = field(default_factory=dict)  # by id, with the block's number
    key: Hashable = None

    @property
    def own(self) -> slice:
        if self.spans is None or self.settings.ranks is None:
            return slice(0, self.tokens)
        return self.spans[self.settings.ranks.rank]

    def cut(self, call: Call, cuts: Mapping[str, Cut]) -> Call:
        """The call with this rank's tokens alone, in the arguments that still have everyone's."""
        assert self.architecture is not None
        given = denoisers.by_name(call.module, call.args, call.kwargs)
        for name, cut in cuts.items():
            if name in given:
                given[name] = self._cut(given[name], cut)
        for name in self.architecture.counts:
            if given.get(name) is not None:
                given[name] = min(max(given[name] - self.own.start, 0), length(self.own))
        return _with_arguments(call, given)

    def joined(self, call: Call) -> Call:
        """The call with everyone's tokens in its first argument."""
        ranks, spans = self.settings.ranks, self.spans
        assert ranks is not None and spans is not None
        states, *rest = call.args
        batch, count, width = states.shape
        if count != length(self.own):
            raise RuntimeError(
                f"with sequence_parallel, the last block must give this rank's {length(self.own)} tokens; "
                f"it gave {count}"
            )
        work = Work("all-gather", f"{self.tokens} tokens from {ranks.size} ranks", "", True, "", 0, 0, 1)
        whole = Layout(
            states.dtype, (batch, self.tokens, width), (self.tokens * width, width, 1), states.device
        )
        gathered = step(call, work, lambda own: ranks.join_tokens(own, spans), [states], [whole])
        return call._replace(args=(*gathered, *rest))

    def _cut(self, value: Any, cut: Cut) -> Any:
        if isinstance(value, list | tuple):
            items = (self._cut(v, cut) if cut.item in (None, i) else v for i, v in enumerate(value))
            return type(value)(items)
        if not isinstance(value, Tensor) or value.dim() <= cut.dim or cut.rank not in (None, value.dim()):
            return value
        text = value.shape[cut.dim] - self.tokens
        if text < 0 or (text and not cut.after_text):
            return value
        return take(value, cut.dim, [slice(0, text), slice(text + self.own.start, text + self.own.stop)])


def begin(settings: Settings, call: Call) -> tuple[CallState, Call]:
    model, config = call.module, settings.config
    call_state = CallState(settings, model)
    call_state.architecture = denoisers.architecture_of(model) if settings.concerns_layers else None
    given = denoisers.by_name(model, call.args, call.kwargs)
    if config is not None and config.dense_steps:
        call_state.is_dense = _current_step(given) < config.dense_steps
    if call_state.architecture is not None:
        call_state.layers = denoisers.layers_of(model, call_state.architecture)
        for index, layer in enumerate(call_state.layers):
            call_state.blocks[id(layer.block)] = layer
            call_state.attentions |= {id(attention): (index, layer) for _, attention in layer.attentions}
        if settings.ranks is None:
            _measure(call_state, given)
        else:
            call = _divide(call_state, settings.ranks, call, given)
    gates = [denoisers.gate_of(layer.block, layer.attentions[0][1]) is None for layer in call_state.layers]
    call_state.key = (
        call_state.is_dense,
        call_state.grid,
        call_state.tokens,
        bool(call_state.spans),
        *call_state.attentions,
        *gates,
    )
    return call_state, call


def _with_arguments(call: Call, given: Mapping[str, Any]) -> Call:
    names = denoisers.parameter_names(call.module)[: len(call.args)]
    args = (*(given[name] for name in names), *call.args[len(names) :])
    return call._replace(args=args, kwargs={name: given[name] for name in call.kwargs})


def _run_in_python(reason: str) -> None:
    """Keeps what follows out of the recording of a module that holds the model."""
    if (recorder := thread_state.recorder()) is not None:
        raise recorder.stop(reason)


def _current_step(given: Mapping[str, Any]) -> int:
    _run_in_python("it holds a model with dense_steps")
    with thread_state.accounted_apart():
        found = pipelines.current_step(pipelines.caller(), given.get("timestep"))
    if found is None:
        raise RuntimeError(
            "dense_steps needs the model to be called by a diffusers pipeline, whose scheduler tells the "
            "step. In a loop of your own, call stretto.compile again after the dense steps"
        )
    return found


def _measure(call_state: CallState, given: Mapping[str, Any]) -> None:
    assert call_state.architecture is not None
    model: Any = call_state.model
    try:
        measured = call_state.architecture.measure(model.config, given)
    except (KeyError, AttributeError, ValueError, IndexError):
        states = given.get("hidden_states")
        got = f"shape {list(states.shape)}" if isinstance(states, Tensor) else type(states).__name__
        raise ValueError(
            f"hidden_states must be the latents that {type(model).__name__} takes; got {got}"
        ) from None
    call_state.grid, call_state.tokens = (
        (None, measured) if isinstance(measured, int) else (measured, prod(measured))
    )
    if call_state.settings.needs_grid and call_state.grid is None:
        raise ValueError(
            f"sparse attention needs tokens that fill a grid, but these {call_state.tokens} are not "
            "num_frames x "
            "height x width. Compile with attention='flash' or 'sage'"
        )


def _divide(call_state: CallState, ranks: Ranks, call: Call, given: dict[str, Any]) -> Call:
    _run_in_python("it holds a model that spans ranks")
    model, pipeline = call_state.model, pipelines.caller()
    obstacle = _find_obstacle(call_state, given)
    with thread_state.accounted_apart():
        facts = {
            "the model": type(model).__name__,
            "attention": repr(call_state.settings.config),
            "exchange": call_state.settings.exchange,
            "what keeps the call on one rank": obstacle,
            "whether the step is dense": call_state.is_dense,
            "autocast": torch._C._is_any_autocast_enabled(),
            **{label: str(getattr(pipeline, name, None)) for name, label in _PIPELINE_FACTS.items()},
            "the checksum of the weights and LoRAs": agreement.describe_weights(model),
        }
        device = next(
            (each.device for each in given.values() if isinstance(each, Tensor)), torch.device("cpu")
        )
        agreed = agreement.agree_on_call(ranks, facts, given, device)
    _measure(call_state, given)  # which now raises on all ranks or on none
    if call_state.tokens < ranks.size:
        obstacle = obstacle or "there are fewer tokens than ranks"
    if obstacle is None:
        call_state.spans = shares(call_state.tokens, ranks.size)
        return _with_arguments(call, agreed)
    reason = f"every rank computes all tokens, because {obstacle}"
    if call.strict and obstacle != _GRADIENTS:
        raise FallbackError(f"strict=True, but {reason}")
    call.stats.add_call([Work("sequence_parallel", "", call.scope, False, reason, 0, 0, 0)], [0.0])
    return call


def _find_obstacle(call_state: CallState, given: Mapping[str, Any]) -> str | None:
    assert call_state.architecture is not None
    if torch.is_grad_enabled():
        leaves = (*pytree.tree_leaves(given), *call_state.model.parameters())
        if any(getattr(leaf, "requires_grad", False) for leaf in leaves):
            return _GRADIENTS
    if any(hooks.remembers(layer.block) for layer in call_state.layers):
        return "a cache skips blocks by what all their tokens hold"
    named = (name for name in call_state.architecture.unsplittable if given.get(name) is not None)
    return next((f"{name} singles out some" for name in named), None)
