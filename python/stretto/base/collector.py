"""Keeps Python's cycle collector out of phases that make many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Each full collection visits every object of every loaded model, which takes as long as a recording."""
    if not gc.isenabled():  # to disable it as well might outlast another thread's pause for good
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
