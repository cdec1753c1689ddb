"""A backend with its settings, for `stretto.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.attention.common import checks
from stretto.base import pickling

_MAX_NESTING = 8  # windows have 2

Pairs = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, init=False, repr=False)
class AttentionConfig:
    """What `stretto.compile(pipe, attention=...)` takes where a backend's name is not enough.

    Args:
        backend: its name.
        dense_steps: how many of the scheduler's first steps keep exact attention.
        dense_layers: how many of the model's first blocks do.
        layers: options for each block in turn, repeated if the blocks are more. They override `options`.
        options: keywords of the backend's call, such as `window`, `tile` and `sparsity`. With `mixture=True`,
            those of `video_sparse`'s `mixture`.
    """

    backend: str
    dense_steps: int
    dense_layers: int
    _layers: tuple[Pairs, ...]

    def __init__(
        self,
        backend: str,
        *,
        dense_steps: int = 0,
        dense_layers: int = 0,
        layers: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(backend, str):
            raise TypeError(f"backend must be a backend's name; got {backend!r}")
        layers = [{}] if layers is None else layers
        if not isinstance(layers, list | tuple) or not layers or not all(map(_is_keywords, layers)):
            raise TypeError(f"layers must be a list of dicts of options, 1 or more; got {layers!r}")
        merged = (sorted({**options, **layer}.items()) for layer in layers)
        vars(self).update(
            backend=str(backend).lower(),
            dense_steps=checks.whole_number("dense_steps", dense_steps, 0),
            dense_layers=checks.whole_number("dense_layers", dense_layers, 0),
            _layers=tuple(tuple((name, _frozen(name, value)) for name, value in each) for each in merged),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in ("backend", "dense_steps", "dense_layers")}
        return pickling.reduce("attention config", **fields, layers=[dict(each) for each in self._layers])

    def __repr__(self) -> str:
        layers = [dict(each) for each in self._layers]
        given = {"dense_steps": self.dense_steps, "dense_layers": self.dense_layers}
        given = {name: value for name, value in given.items() if value}
        shown = {**given, **(layers[0] if len(layers) == 1 else {"layers": layers})}
        return (
            f"AttentionConfig({', '.join([repr(self.backend), *(f'{k}={v!r}' for k, v in shown.items())])})"
        )


def options_of(config: AttentionConfig, layer: int) -> dict[str, Any]:
    return dict(config._layers[layer % len(config._layers)])


def cycle_length(config: AttentionConfig) -> int:
    return len(config._layers)


def _is_keywords(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def _frozen(name: str, value: Any, depth: int = 0) -> Any:
    """Recordings keep the options, so a later change to the caller's list must not reach them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range) and depth < _MAX_NESTING:
        return tuple(_frozen(name, each, depth + 1) for each in value)
    if value is not None and not isinstance(value, int | float | str):
        raise TypeError(f"{name} must be a number, a string or lists of those; got {type(value).__name__}")
    return value
