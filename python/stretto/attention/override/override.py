"""Surrounds the calls of a model, its blocks and its attention layers."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from stretto.attention.common import modes
from stretto.attention.config import options_of
from stretto.attention.override import backends
from stretto.attention.override.backends import Operands
from stretto.attention.override.call_state import CallState, Settings, begin
from stretto.attention.override.layer import SelfAttention
from stretto.attention.parallel.ranks import length
from stretto.base import pickling
from stretto.base.stats import join_scopes
from stretto.capture.replay.override import Call, Override
from stretto.capture.trace import thread_state
from stretto.capture.trace.modes import unpatched
from stretto.integrations import denoisers

# With fewer queries or keys than this, a lossy backend would save too little to be worth its error.
LARGE = 256

_ATTENTION = torch._C._nn.scaled_dot_product_attention  # whatever patch has taken its public name
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Current(threading.local):
    call_state: CallState | None = None
    inside: nn.Module | None = None  # the module whose call is being overridden
    catcher: "_InLayer | None" = None


_current = _Current()
_self_attentions: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@contextmanager
def _set(name: str, value: Any) -> Iterator[None]:
    outer = getattr(_current, name)
    setattr(_current, name, value)
    try:
        yield
    finally:
        setattr(_current, name, outer)


@dataclass(frozen=True)
class AttentionOverride(pickling.ByFields, Override):
    KIND = "attention override"

    settings: Settings

    def members(self, module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
        for path, model, architecture in denoisers.models_in(module) if self.settings.concerns_layers else ():
            found = [("", model), (denoisers.EXIT, getattr(model, denoisers.EXIT))]
            for layer in denoisers.layers_of(model, architecture):
                found += [(layer.path, layer.block), *layer.attentions]
                _self_attentions.update(attention for _, attention in layer.attentions)
            yield from ((join_scopes(path, name), member) for name, member in found)

    @contextmanager
    def entered(self, call: Call) -> Iterator[Call]:
        call_state, module = _current.call_state, call.module
        is_model = self.settings.concerns_layers and denoisers.architecture_of(module) is not None
        if (
            call_state is None
            or call_state.settings != self.settings
            or (is_model and call_state.model is not module)
        ):
            call_state, call = begin(self.settings, call)
        if _current.inside is module and _current.catcher is not None:
            _current.catcher.is_superseded = True
        with _set("call_state", call_state):
            yield call

    def situation(self, module: nn.Module) -> Hashable:
        return _current.call_state and _current.call_state.key, _current.inside is module

    def run(self, call: Call, forward: Callable[..., Any]) -> Any:
        call_state, module = _current.call_state, call.module
        assert call_state is not None
        # A replaced forward may call the one that it replaced. The outer wrapper cuts, and the inner attends.
        if _current.inside is module and id(module) not in call_state.attentions:
            return forward(*call.args, **call.kwargs)
        with _set("inside", module), ExitStack() as stack:
            if _covers_all(call_state) and not any(
                isinstance(mode, _Everywhere) and mode.settings == self.settings
                for mode in _get_current_function_mode_stack()
            ):
                stack.enter_context(_Everywhere(self.settings, call))
            if id(module) in call_state.attentions:
                return _run_attention(call_state, call, forward)
            if self.settings.needs_grid and module in _self_attentions:
                raise RuntimeError(
                    "a sparse attention layer was called outside its model's compiled forward, which alone "
                    "knows the grid. Call the model; if you replaced its forward, compile it again"
                )
            if call_state.architecture is not None and module is call_state.model:
                stack.enter_context(_kept_for_backward(call_state))
            if call_state.architecture is not None and call_state.spans is not None:
                if module is call_state.model:
                    call = call_state.cut(call, call_state.architecture.cuts)
                elif id(module) in call_state.blocks:
                    call = call_state.cut(call, call_state.blocks[id(module)].cuts)
                elif module is getattr(call_state.model, denoisers.EXIT):
                    call = call_state.joined(call)
            return forward(*call.args, **call.kwargs)


def _covers_all(call_state: CallState) -> bool:
    """Whether the backend takes calls wherever they are made, and not only in the layers of a known model."""
    settings = call_state.settings
    if settings.config is None or settings.needs_grid or call_state.is_dense:
        return False
    return not settings.lossy or call_state.architecture is None


@contextmanager
def _kept_for_backward(call_state: CallState) -> Iterator[None]:
    """Gradient checkpointing calls each block again, after the model's own call has ended."""
    state, name = vars(call_state.model), "_gradient_checkpointing_func"
    checkpoint = state.get(name) if state.get("gradient_checkpointing") and torch.is_grad_enabled() else None
    if checkpoint is None or thread_state.recorder() is not None:
        yield
        return
    in_pytorch = thread_state.passing_through()

    def checkpoint_with_state(block: nn.Module, *args: Any) -> Any:
        def repeatable(*args: Any) -> Any:
            with _set("call_state", call_state), thread_state.entered(passes_through=in_pytorch):
                return block(*args)

        return checkpoint(repeatable, *args)

    state[name] = checkpoint_with_state
    try:
        yield
    finally:
        state[name] = checkpoint


class _Catcher(thread_state.OwnMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        if function is _ATTENTION:
            output = self.attend(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
            if output is not None:
                return output
        return function(*args, **kwargs)

    def attend(self, **arguments: Any) -> Tensor | None:
        """None leaves the call as it is."""
        raise NotImplementedError


def _operands(arguments: dict[str, Any]) -> Operands:
    tensors = modes.autocast(arguments["query"], *(arguments.get(name) for name in _PARAMETERS[1:4]))
    return Operands(*tensors, scale=arguments.get("scale"))  # type: ignore[misc]


class _Everywhere(_Catcher):
    def __init__(self, settings: Settings, call: Call) -> None:
        self.settings, self._call = settings, call

    def attend(self, **arguments: Any) -> Tensor | None:
        call_state, config = _current.call_state, self.settings.config
        if (
            call_state is None
            or config is None
            or call_state.settings != self.settings
            or not _covers_all(call_state)
        ):
            return None
        shapes = [arguments[name].shape for name in _PARAMETERS[:3]]
        if arguments.get("dropout_p") or any(len(shape) != 4 or 0 in shape for shape in shapes):
            return None
        (batch, heads, queries, _), (_, groups, keys, _), _ = shapes
        if self.settings.lossy and min(queries, keys) < LARGE:
            return None
        is_grouped = bool(arguments.get("enable_gqa"))
        if shapes[1][:2] != shapes[2][:2] or shapes[1][0] != batch or (groups != heads and not is_grouped):
            return None
        options = {name: True for name in ("is_causal", "enable_gqa") if arguments.get(name)}
        given = (*options, *["attn_mask"] * (arguments.get("attn_mask") is not None))
        operands = _operands(arguments)
        backend = backends.find_dense(config.backend, operands.query, given)
        if backend is None or (backends.is_planned(backend) and thread_state.recorder() is not None):
            return None
        return backends.attend_densely(self._call, backend, operands, options | options_of(config, 0))


class _InLayer(_Catcher):
    def __init__(self, call_state: CallState, call: Call) -> None:
        self._call_state, self._call = call_state, call
        self.calls = 0
        self.is_superseded = False

    def attend(self, **arguments: Any) -> Tensor | None:
        if self.is_superseded:
            return None
        self.calls += 1
        if self.calls > 1:
            if _processor(self._call) in denoisers.CROSS_ATTENDING_PROCESSORS or not _must_catch(
                self._call_state
            ):
                return None
            raise _unusable(self._call_state, self._call, "attends more than once")
        shapes = {arguments[name].shape[:3] for name in _PARAMETERS[:3]}
        query = arguments["query"]
        if query.dim() != 4 or len(shapes) > 1 or query.shape[2] < length(self._call_state.own):
            problem = "does not attend from all of its tokens to all of them"
        elif arguments.get("is_causal") or arguments.get("dropout_p"):
            problem = "attends causally or with dropout"
        else:
            return SelfAttention(self._call_state, self._call, _operands(arguments)).run()
        if _must_catch(self._call_state):
            raise _unusable(self._call_state, self._call, problem)
        return None


def _run_attention(call_state: CallState, call: Call, forward: Callable[..., Any]) -> Any:
    with _InLayer(call_state, call) as catcher, _set("catcher", catcher):
        result = forward(*call.args, **call.kwargs)
    if not (catcher.calls or catcher.is_superseded) and (
        _must_catch(call_state) or call_state.settings.lossy
    ):
        raise _unusable(call_state, call, "does not call torch.nn.functional.scaled_dot_product_attention")
    return result


def _must_catch(call_state: CallState) -> bool:
    """Whether attention that is left as it is would give another result than was asked for."""
    return call_state.settings.needs_grid or call_state.spans is not None


def _processor(call: Call) -> str:
    return type(getattr(call.module, "processor", call.module)).__name__


def _unusable(call_state: CallState, call: Call, problem: str) -> ValueError:
    config = call_state.settings.config
    asked = "sequence_parallel" if call_state.spans or config is None else f"attention={config.backend!r}"
    return ValueError(
        f"{asked} cannot be applied to {call.scope}, whose processor {_processor(call)} {problem}. "
        "Use the model's stock processor, with diffusers' native attention backend"
    )
