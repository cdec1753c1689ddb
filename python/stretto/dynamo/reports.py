"""Whose report a graph's work goes into.

Dynamo shares one graph among all instances of a class, so that is only known when the graph is called.
"""

import sys
import threading
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from stretto.base.report import Report
from stretto.base.stats import Stats

_MODULE_CALL = nn.Module._call_impl.__code__


class _Account:
    """The statistics of one module or function that was passed to `torch.compile`."""

    def __init__(self, owner: Any) -> None:
        is_module = isinstance(owner, nn.Module)
        self.name = type(owner).__name__ if is_module else getattr(owner, "__name__", type(owner).__name__)
        self.paths = {id(module): path for path, module in owner.named_modules()} if is_module else {}
        self.all_stats: dict[str, Stats] = {}  # by the path of the module that was running


_accounts = WeakIdKeyDictionary()
_lock = threading.Lock()


def current(unowned: Stats) -> Stats:
    """The stats for a graph that is being called. Where no owner can be remembered, `unowned`."""
    frame: Any = sys._getframe()
    running = None
    while frame is not None and not _is_entry(frame):
        if running is None and frame.f_code is _MODULE_CALL:
            running = frame.f_locals["self"]
        frame = frame.f_back
    owner = None if frame is None else _owner(frame.f_locals.get("fn"))
    if not type(owner).__weakrefoffset__:
        return unowned
    with _lock:
        account = _accounts.get(owner)
        if account is None:
            account = _accounts[owner] = _Account(owner)
        path = account.paths.get(id(running), "")
        if path not in account.all_stats:
            account.all_stats[path] = Stats(account.name, path)
        return account.all_stats[path]


def module_reports(module: nn.Module, component: str) -> list[Report]:
    """On the module and its descendants, wherever one of them or of their methods was compiled."""
    members = getattr(module, "_orig_mod", module).named_modules()
    return [stats.report(component, path) for path, member in members for stats in _all_stats_of(member)]


def function_reports(function: object) -> list[Report]:
    """Empty unless `torch.compile` returned this function."""
    if isinstance(function, nn.Module) or not hasattr(function, "_torchdynamo_orig_callable"):
        return []
    found = _all_stats_of(_owner(function))
    if not found:
        raise ValueError("target must have run under torch.compile(backend='stretto'); this function has not")
    return [stats.report(stats.component) for stats in found]


def _all_stats_of(owner: object) -> list[Stats]:
    with _lock:
        return list(_accounts[owner].all_stats.values()) if owner in _accounts else []


def _is_entry(frame: Any) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"].startswith("torch.")


def _owner(function: Any) -> Any:
    """The module whose method this is, or else the function under all its wrappers."""
    while not isinstance(function, nn.Module):
        if isinstance(getattr(function, "__self__", None), nn.Module):
            return function.__self__
        inner = getattr(function, "__wrapped__", getattr(function, "__func__", None))
        if inner is None:
            break
        function = inner
    return function
