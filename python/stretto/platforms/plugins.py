"""Platforms from other packages: entry points in `stretto.platforms` that name a `Platform` class."""

from __future__ import annotations

import sys
import threading
from importlib.metadata import EntryPoint, distributions

from stretto import _core
from stretto.base.log import logger
from stretto.platforms.builtin import BUILT_IN
from stretto.platforms.interface import Device, Platform, Problem, Status

GROUP = "stretto.platforms"
_thread = threading.local()


class _Malformed(Exception):
    pass


def installed(group: str = GROUP) -> list[EntryPoint]:
    """Reads package by package, since `entry_points()` fails for all if one is damaged."""
    found: dict[tuple[str, str], EntryPoint] = {}
    for package in distributions():
        try:
            if group in (package.read_text("entry_points.txt") or ""):
                for each in package.entry_points.select(group=group):
                    found.setdefault((each.name, each.value), each)
        except Exception as error:
            logger.warning("the entry points of %s cannot be read (%r); reinstall it", package.name, error)
    return [found[key] for key in sorted(found)]


def examine(entry: EntryPoint) -> tuple[Platform | None, Status]:
    """A plugin that is malformed, raises or hangs gives no platform, and a status that says why."""
    # Another thread would wait for the import that is waiting for it.
    outcome = _attempt(entry) if _is_being_imported(entry) else _within(_core.probe_timeout(), entry)
    if not isinstance(outcome, str):
        return outcome
    package = entry.dist.name if entry.dist else "its package"
    problem = Problem(f"the plugin {entry.name} = {entry.value} {outcome}", f"update or uninstall {package}")
    return None, Status(problem.what, (problem,))


def is_loading() -> bool:
    """Whether this thread is running a plugin's code."""
    return getattr(_thread, "is_loading", False)


def _is_being_imported(entry: EntryPoint) -> bool:
    package = sys.modules.get(entry.value.partition(":")[0].partition(".")[0].strip())
    return getattr(getattr(package, "__spec__", None), "_initializing", False)


def _load(entry: EntryPoint) -> tuple[Platform, Status]:
    if entry.name in BUILT_IN:
        raise _Malformed("takes the name of a built-in platform")
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Platform)):
        raise _Malformed(f"must name a subclass of stretto.platforms.Platform; got {kind!r}")
    if getattr(kind, "name", None) != entry.name:
        raise _Malformed(f"must have the `name` {entry.name!r}; got {getattr(kind, 'name', None)!r}")
    if not isinstance(getattr(kind, "device_type", None), str):
        raise _Malformed("must have a `device_type`, which is a string")
    platform = kind()
    status = platform.status()
    if not isinstance(status, Status) or not all(isinstance(each, Problem) for each in status.problems):
        raise _Malformed(f"must give a Status, with a tuple of Problems, from status(); got {status!r}")
    if status.obstacle is None:
        devices = platform.devices
        indices = [each.index if isinstance(each, Device) else None for each in devices]
        if not indices or indices != list(range(len(indices))):
            raise _Malformed(f"must give Devices with the indices 0, 1 and so on; got {devices!r}")
    return platform, status


def _attempt(entry: EntryPoint) -> tuple[Platform, Status] | str:
    """The platform, or what went wrong."""
    _thread.is_loading = True
    try:
        return _load(entry)
    except _Malformed as error:
        return str(error)
    except BaseException as error:  # sys.exit, too
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        return f"raised {type(error).__name__}: {error}"
    finally:
        _thread.is_loading = False


def _within(seconds: float, entry: EntryPoint) -> tuple[Platform, Status] | str:
    """A thread that hangs is left behind."""
    outcome: list[tuple[Platform, Status] | str] = []
    thread = threading.Thread(
        target=lambda: outcome.append(_attempt(entry)), name="stretto-plugin", daemon=True
    )
    thread.start()
    thread.join(seconds)
    return outcome[0] if outcome else f"gave no answer in {seconds:g} s"
