"""Checks the attention and the ranks that `stretto.compile` is asked for, before anything is changed."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stretto.attention import registry
from stretto.attention.common import checks
from stretto.attention.common.backend import Attention
from stretto.attention.config import AttentionConfig, cycle_length, options_of
from stretto.attention.override import backends
from stretto.attention.override.call_state import Settings
from stretto.attention.override.override import AttentionOverride
from stretto.attention.parallel import ulysses
from stretto.attention.parallel.ranks import Ranks
from stretto.attention.sparse import gates
from stretto.base import pickling
from stretto.base.log import logger
from stretto.integrations import denoisers
from stretto.platforms import selection

_EXCHANGES = ("ulysses", "ring")
_FROM_THE_MODEL = frozenset(
    {"query", "key", "value", "attn_mask", "is_causal", "scale", "enable_gqa", "return_lse"}
    | {"grid", "gate", "text_lengths"}
)


@dataclass(frozen=True)
class Choice(pickling.ByFields):
    KIND = "attention choice"

    settings: Settings
    in_pipeline: bool

    def override_for(self, module: nn.Module, name: str) -> AttentionOverride | None:
        settings = self.settings_for(module)
        if self.settings.needs_grid and not settings.needs_grid and denoisers.is_denoiser(module):
            logger.warning(
                "%s stays dense: Stretto does not know the grid of a %s", name, type(module).__name__
            )
        return AttentionOverride(settings) if settings.config or settings.ranks else None

    def settings_for(self, module: nn.Module) -> Settings:
        """Leaves out what does not concern this one of the target's modules."""
        settings = self.settings
        architectures = [architecture for _, _, architecture in denoisers.models_in(module)]
        if settings.needs_grid:
            applies = bool(architectures) and all(each.is_video for each in architectures)
        else:
            applies = not (settings.lossy and self.in_pipeline) or denoisers.is_denoiser(module)
        if not applies:
            settings = replace(settings, config=None, lossy=False, needs_grid=False)
        if not architectures:
            settings = replace(settings, ranks=None, exchange=None)
        return settings


def choose(
    components: Mapping[str, nn.Module], in_pipeline: bool, attention: Any, group: Any, exchange: Any
) -> Choice:
    if attention is not None and not isinstance(attention, str | AttentionConfig):
        raise TypeError(f"attention must be a backend's name or an AttentionConfig; got {attention!r}")
    if exchange is not None and (not isinstance(exchange, str) or exchange not in _EXCHANGES):
        raise ValueError(f"exchange must be one of {_EXCHANGES}; got {exchange!r}")
    if exchange is not None and group is None:
        raise ValueError("exchange needs sequence_parallel")
    ranks = None if group is None else Ranks.of(group, "sequence_parallel")
    if ranks is not None and not any(next(denoisers.models_in(each), None) for each in components.values()):
        raise ValueError(
            f"sequence_parallel needs one of {denoisers.known_models(False)}; got {_kinds(components)}. "
            "Another model can call stretto.attention.ulysses_attention or ring_attention itself"
        )
    plain = Settings(None, False, False, ranks if ranks and ranks.size > 1 else None, exchange)
    if attention is not None:
        return _with_backend(plain, components, in_pipeline, attention, "attention")
    if (preferred := registry.from_environment()) is not None:
        try:
            return _with_backend(plain, components, in_pipeline, preferred, registry.VARIABLE)
        except ValueError as refusal:
            if preferred.lower() not in registry.names():
                raise
            # The variable holds for a whole process, and so for models that its backend cannot serve.
            logger.warning("%s. Compiling with exact attention", refusal)
    return Choice(plain, in_pipeline)


def _with_backend(
    plain: Settings, components: Mapping[str, nn.Module], in_pipeline: bool, attention: Any, source: str
) -> Choice:
    config = attention if isinstance(attention, AttentionConfig) else AttentionConfig(attention)
    kind = _find(source, config.backend, next(iter(components.values()), None), None)
    dense = "Dense backends, such as flash and sage, work on any model"
    if kind.paged:
        raise ValueError(
            f"{source} is {kind.name!r}, but that takes a paged cache, which only decoding has. {dense}"
        )
    if (config.dense_steps or config.dense_layers) and not kind.lossy:
        raise ValueError(f"dense_steps and dense_layers need a lossy backend; {kind.name} is exact")
    if plain.exchange == "ring" and (kind.needs_grid or "lse" not in kind.features):
        raise ValueError(
            f"exchange='ring' cannot merge the parts of {kind.name} attention; 'ulysses' would work"
        )
    choice = Choice(replace(plain, config=config, lossy=kind.lossy, needs_grid=kind.needs_grid), in_pipeline)
    served = {name: module for name, module in components.items() if choice.settings_for(module).config}
    if not served and (kind.needs_grid or kind.lossy):
        needs = f"one of {denoisers.known_models(True)}" if kind.needs_grid else "a denoiser, with a timestep"
        raise ValueError(
            f"{source} is {kind.name!r}, but that needs {needs}; got {_kinds(components)}. "
            + (dense if kind.needs_grid else "Compile the module that is to use it by itself")
        )
    _check_options(kind, config, plain.ranks is not None)
    for name, module in served.items():
        models = list(denoisers.models_in(module)) if choice.settings.concerns_layers else []
        if not models and (config.dense_layers or cycle_length(config) > 1):
            raise ValueError(
                f"dense_layers and layers need a lossy backend and one of {denoisers.known_models(False)}; "
                f"got {kind.name} and {type(module).__name__}"
            )
        for _, model, architecture in models:
            _check_model(source, config, model, denoisers.layers_of(model, architecture))
            if kind.name == "video_sparse" and gates.left_behind(model):
                logger.warning(
                    "the checkpoint of %s has %s weights, which diffusers has not loaded, so its gates "
                    "count as zero; call stretto.attention.load_gates first",
                    *(name, denoisers.GATE),
                )
    return choice


def _kinds(components: Mapping[str, nn.Module]) -> str:
    return ", ".join(dict.fromkeys(type(module).__name__ for module in components.values())) or "no module"


def _find(source: str, name: str, module: Any, heads: tuple[int, torch.dtype] | None) -> type[Attention]:
    """For the device that the module is on, or else the one that it may be moved or offloaded to."""
    weight = None if module is None else next(module.parameters(), None)
    if weight is None or weight.is_meta:
        return registry.choose(source, name, selection.current().platform, heads)
    try:
        return registry.choose(source, name, registry.platform_of(weight.device.type), heads)
    except ValueError:
        if (platform := selection.current().platform).device_type == weight.device.type:
            raise
        return registry.choose(source, name, platform, heads)


def _check_options(kind: type[Attention], config: AttentionConfig, spans_ranks: bool) -> None:
    for layer in range(cycle_length(config)):
        options = options_of(config, layer)
        if spans_ranks:
            ulysses.require_separable_heads(options)
        function = kind.__call__
        if kind.name == "video_sparse" and options.pop("mixture", False):
            function = kind.mixture  # type: ignore[attr-defined]
        parameters = inspect.signature(function).parameters
        offered = [name for name in list(parameters)[1:] if name not in _FROM_THE_MODEL]
        if kind in registry.BUILT_IN and not kind.needs_grid:
            offered = []  # a window or a cap is the model's to ask for
        elif any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = [name for name in options if name not in _FROM_THE_MODEL]
        if unknown := [name for name in options if name not in offered]:
            raise TypeError(
                f"the options of {kind.name} are {', '.join(offered) or 'none'}; got {unknown[0]}"
            )


def _check_model(source: str, config: AttentionConfig, model: Any, layers: list[denoisers.Layer]) -> None:
    if cycle_length(config) > max(len(layers), 1):
        raise ValueError(
            f"layers must have at most the {len(layers)} entries of {type(model).__name__}; "
            f"got {cycle_length(config)}"
        )
    if not layers:
        return
    attention: Any = layers[0].attentions[0][1]
    heads, size = attention.heads, attention.inner_dim // attention.heads
    dtype = next(attention.parameters()).dtype
    kind = _find(source, config.backend, model, (size, dtype) if dtype in Attention.dtypes else None)
    if not kind.needs_grid or kind not in registry.BUILT_IN:
        return
    token = torch.zeros(1, heads, 1, size, dtype=torch.float32, device="cpu")
    for layer in range(cycle_length(config)):
        if "tile" in (options := options_of(config, layer)):
            checks.whole_numbers("tile", options["tile"], 3, 1)
        function, options = backends.sparse_call(kind(), config, layer, (1, 1, 1))
        function(token, token, token, grid=(1, 1, 1), **options)  # which names a bad option
