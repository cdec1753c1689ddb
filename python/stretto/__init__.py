"""Stretto makes PyTorch diffusion pipelines faster, in seconds, with the same results."""

from importlib import import_module

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any

    from stretto import attention, ep, ops, platforms
    from stretto import ray as ray  # not in __all__, where it would hide Ray itself
    from stretto.api import compile, explain, release, restore
    from stretto.errors import FallbackError
    from stretto.profiling import profile
    from stretto.report import Report

    __version__: str
    current_platform: platforms.Platform

__all__ = [
    "FallbackError",
    "Report",
    "__version__",
    "attention",
    "compile",
    "current_platform",
    "ep",
    "explain",
    "ops",
    "platforms",
    "profile",
    "release",
    "restore",
]

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    "compile": "api",
    "explain": "api",
    "release": "api",
    "restore": "api",
    "Report": "report",
    "FallbackError": "errors",
    "profile": "profiling",
}


def __getattr__(name: str) -> "Any":
    if name == "__version__":
        return import_module("importlib.metadata").version("stretto")
    if name == "current_platform":
        return import_module("stretto.platforms.selection").current().platform
    if name in ("attention", "ep", "ops", "platforms", "ray"):
        return import_module(f"stretto.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'stretto' has no attribute {name!r}")
    return getattr(import_module(f"stretto.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
