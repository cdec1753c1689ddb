"""The list of backends, and the choice among them."""

import functools
import os
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stretto.attention.common.backend import FEATURE_OF, Attention, AttentionBackend
from stretto.attention.dense.flash import FlashAttention
from stretto.attention.dense.native import NativeAttention
from stretto.attention.dense.sage import SageAttention
from stretto.attention.dense.vendors import GpuFlashAttention, GpuSageAttention
from stretto.attention.paged.block import BlockAttention
from stretto.attention.sparse.sliding_tile import SlidingTileAttention
from stretto.attention.sparse.video_sparse import VideoSparseAttention
from stretto.base.log import logger
from stretto.platforms import Platform, builtin, plugins, selection

VARIABLE = "STRETTO_ATTENTION_BACKEND"
GROUP = "stretto.attention_backends"

# Classes that share a name run on different devices.
BUILT_IN: tuple[type[Attention], ...] = (
    NativeAttention,
    FlashAttention,
    GpuFlashAttention,
    BlockAttention,
    SlidingTileAttention,
    VideoSparseAttention,
    SageAttention,
    GpuSageAttention,
)
_BUILT_IN_NAMES = tuple(map(str, AttentionBackend))
_USUAL_HEAD_SIZE = 64  # for asking whether a backend can run at all
_added: list[type[Attention]] = []
_lock = threading.Lock()

Kind = TypeVar("Kind", bound=type[Attention])


def add_backend(kind: Kind) -> Kind:
    """Makes a subclass of `Attention` available under its `name`. Works as a decorator too."""
    if not (isinstance(kind, type) and issubclass(kind, Attention)):
        raise TypeError(f"a backend must be a subclass of stretto.attention.Attention; got {kind!r}")
    name, devices = getattr(kind, "name", None), kind.device_types
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"a backend's `name` must be of small letters, digits and underscores; got {name!r}")
    for field, item in (("device_types", str), ("dtypes", torch.dtype), ("features", str)):
        declared = () if field == "device_types" and devices is None else getattr(kind, field)
        if not isinstance(declared, tuple | list | set | frozenset) or not all(
            isinstance(each, item) for each in declared
        ):
            raise TypeError(
                f"the `{field}` of {name} must be a collection of {item.__name__}; got {declared!r}"
            )
    with _lock:
        # A class that is defined again, as in a notebook, replaces its former self.
        others = [each for each in _added if (_path(each), each.name) != (_path(kind), name)]
        for other in (*BUILT_IN, *others):
            if other.name == name and not (
                devices and other.device_types and set(devices).isdisjoint(other.device_types)
            ):
                raise ValueError(
                    f"{name} is the name of {_path(other)}; take another, or other `device_types`"
                )
        _added[:] = [*others, kind]
    _chosen_for_call.cache_clear()
    return kind


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _load_plugin(name: str) -> str | None:
    """Adds the backends of that name that packages declare. Gives what is wrong with one that is broken."""
    problem = None
    for entry in plugins.installed(GROUP):
        if entry.name != name:
            continue
        try:
            kind = entry.load()
            if getattr(kind, "name", None) != name:
                raise ValueError(f"its `name` must be {name!r}; got {getattr(kind, 'name', None)!r}")
            add_backend(kind)
        except (Exception, SystemExit) as error:
            package = entry.dist.name if entry.dist else "its package"
            problem = (
                f"the plugin {name} = {entry.value} raised {type(error).__name__}: {error} "
                f"(update or uninstall {package})"
            )
            logger.warning("%s", problem)
    return problem


def forget() -> None:
    """For tests, which install plugins and change the machine."""
    _added.clear()
    _load_plugin.cache_clear()
    _chosen_for_call.cache_clear()


def names() -> list[str]:
    """Of every backend, whether or not it can be used here. Loads no plugin."""
    others = [*(each.name for each in _added), *(each.name for each in plugins.installed(GROUP))]
    return list(dict.fromkeys([*_BUILT_IN_NAMES, *others]))


def find(name: str, device_type: str) -> type[Attention] | str:
    """The backend of that name, for that device if there is one; or why there is none.

    A plugin is imported only when its name is wanted, and never for what a built-in backend covers.
    """

    def best() -> tuple[type[Attention] | None, bool]:
        named = [each for each in (*BUILT_IN, *_added) if each.name == name]
        fitting = [each for each in named if each.device_types is None or device_type in each.device_types]
        return next(iter(fitting or named), None), bool(fitting)

    kind, fits = best()
    if not fits:
        problem = _load_plugin(name)
        kind, fits = best()
        if problem and not fits:
            return problem
    return kind or f"there are only {', '.join(names())}"


def from_environment() -> str | None:
    return os.environ.get(VARIABLE, "").strip() or None


def _is_dense(kind: type[Attention]) -> bool:
    return not (kind.paged or kind.needs_grid)


@dataclass(frozen=True)
class _Request:
    """What one caller needs of a backend."""

    platform: Platform
    heads: tuple[int, torch.dtype] | None = None  # their size and type, if those are known
    features: Collection[str] | None = None  # None unless it is a call with keys and values

    def resolve(self, name: str) -> type[Attention] | str:
        """The backend, or why it does not fit."""
        platform = self.platform
        kind = find(name, platform.device_type)
        if isinstance(kind, str):
            return kind
        if kind in BUILT_IN and name not in platform.attention_backends:
            return f"the {platform.name} platform does not offer it"
        if self.features is not None and not _is_dense(kind):
            needs = "takes a paged cache" if kind.paged else "needs a video's grid"
            return f"it {needs}, so call what stretto.attention.get_backend({name!r}) gives"
        if self.heads and self.features is None and self.heads[1] not in platform.supported_dtypes:
            return f"the {platform.name} platform does not compute in {self.heads[1]}"
        if missing := sorted(set(self.features or ()).difference(kind.features)):
            return f"it lacks the feature{'s' * (len(missing) > 1)} {', '.join(missing)}"
        try:
            usual = min(_USUAL_HEAD_SIZE, kind.max_head_size or _USUAL_HEAD_SIZE), next(iter(kind.dtypes))
            return kind.why_unsupported(platform.device_type, *(self.heads or usual)) or kind
        except Exception as error:  # a plugin's
            return f"its why_unsupported raised {type(error).__name__}: {error}"

    def choose(self, source: str, selected: Any) -> type[Attention]:
        if selected is None:
            for name in self.platform.attention_backends:
                kind = self.resolve(name)
                if not isinstance(kind, str) and _is_dense(kind) and not kind.lossy:
                    return kind
            raise self._refusal(f"no attention backend of the {self.platform.name} platform fits")
        if not isinstance(selected, str):
            raise TypeError(f"{source} must be a backend's name; got {selected!r}")
        kind = self.resolve(str(selected).lower())
        if isinstance(kind, str):
            raise self._refusal(f"{source} is {str(selected)!r}, but {kind}")
        return kind

    def _refusal(self, problem: str) -> ValueError:
        known = dict.fromkeys([*self.platform.attention_backends, *(each.name for each in _added)])
        kinds = [kind for kind in map(self.resolve, known) if not isinstance(kind, str)]
        instead = ", ".join(kind.name + " (lossy)" * kind.lossy for kind in kinds)
        if not instead:
            instead = f"none; the platform computes in {', '.join(map(str, self.platform.supported_dtypes))}"
        scope = "For heads of {} in {}".format(*self.heads) if self.heads else f"On {self.platform.name}"
        return ValueError(f"{problem}. {scope}, these would work: {instead}")


def select(platform: Platform, selected: str | None, head_size: int, dtype: torch.dtype) -> type[Attention]:
    if type(head_size) is not int or head_size < 1:
        raise ValueError(f"head_size must be a whole number, 1 or more; got {head_size!r}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype; got {dtype!r}")
    request = _Request(platform, (head_size, dtype))
    return (
        request.choose(VARIABLE, from_environment())
        if selected is None
        else request.choose("selected", selected)
    )


def choose(
    source: str, name: str, platform: Platform, heads: tuple[int, torch.dtype] | None
) -> type[Attention]:
    """For a name from the argument or variable `source`, and heads of a size and type if those are known."""
    return _Request(platform, heads).choose(source, name)


def platform_of(device_type: str) -> Platform:
    """The platform for tensors on such a device, which need not be the process's own."""
    if device_type == builtin.Cpu.device_type:
        return builtin.Cpu()
    if device_type != "meta" and (current := selection.current().platform).device_type == device_type:
        return current
    members = {"name": device_type, "device_type": device_type}
    return type("OtherPlatform", (Platform,), members)()


def get_backend(name: str, device: torch.device | str | None = None) -> Any:
    """The backend of that name for tensors on `device`, by default the current platform's.

    Raises ValueError, which lists what would work, if there is none.
    """
    platform = selection.current().platform if device is None else platform_of(torch.device(device).type)
    if not isinstance(name, str):
        raise TypeError(f"name must be a backend's name; got {name!r}")
    return _Request(platform).choose("name", name)()


def for_call(
    selected: str | None, device_type: str, head_size: int, dtype: torch.dtype, arguments: tuple[str, ...]
) -> Callable[..., Any]:
    """The backend for one call of `scaled_dot_product_attention`, which has those optional `arguments`."""
    if selected is None:
        return _chosen_for_call(None, from_environment(), device_type, head_size, dtype, arguments)
    if not isinstance(selected, str):
        raise TypeError(f"backend must be a backend's name; got {selected!r}")
    return _chosen_for_call(selected, None, device_type, head_size, dtype, arguments)


@functools.lru_cache(maxsize=1024)
def _chosen_for_call(
    selected: str | None,
    preferred: str | None,
    device_type: str,
    head_size: int,
    dtype: torch.dtype,
    arguments: tuple[str, ...],
) -> Attention:
    """The variable holds for a whole process, so a call that its backend cannot take gets the default."""
    request = _Request(platform_of(device_type), (head_size, dtype), [FEATURE_OF[each] for each in arguments])
    if preferred is None:
        return request.choose("backend", selected)()
    try:
        return request.choose(VARIABLE, preferred)()
    except ValueError as refusal:
        kind = find(preferred.lower(), device_type)
        if isinstance(kind, str):
            raise
        default = request.choose(VARIABLE, None)
        (logger.warning if _is_dense(kind) else logger.info)("%s. Such calls use %s", refusal, default.name)
        return default()
