"""Locks that a forked child finds free, whichever thread of its parent held them."""

import os
import threading
import weakref

_all: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    """For state that is still usable if its holder stops at any line."""
    _all.add(lock := threading.Lock())
    return lock


def _release_all() -> None:
    for lock in _all:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
