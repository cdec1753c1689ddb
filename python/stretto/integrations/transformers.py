"""The hooks through which transformers collects hidden states and attention maps, and its test for tracing.

A model installs the hooks at its first `output_hidden_states=True` call and leaves them there. They append to
a collector that the model's own `forward` makes and returns, so a recording of that `forward` sees it all.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_HOME = "transformers.utils.output_capturing"
_IMPORT_UTILS = "transformers.utils.import_utils"

# Set on a model along with the hooks.
INSTALLED_FLAG = "_output_capturing_hooks_installed"


def is_capturing_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == _HOME


def is_collecting() -> bool:
    """Whether a caller further up waits for the hooks to hand it real tensors."""
    collector = getattr(sys.modules.get(_HOME), "_active_collector", None)
    return collector is not None and bool(collector.get())


def is_plain_cache(value: object) -> bool:
    """Whether it is a cache of keys and values, or a layer of one, which is no more than its attributes."""
    return type(value).__module__ == "transformers.cache_utils"


@contextmanager
def tracing_announced() -> Iterator[None]:
    """Makes `is_tracing` true of every tensor on this thread, so that transformers reads no values.

    Its shortcuts, such as dropping a mask that hides nothing, spare fake tensors only. But a recording is
    given its arguments as they are, and a boolean mask reaches those shortcuts without a cast.
    """
    library = sys.modules.get(_IMPORT_UTILS)
    is_fake = getattr(library, "is_fake_tensor", None)
    if is_fake is None:
        yield
        return
    thread = threading.get_ident()

    def is_recorded(x: object) -> bool:
        return (threading.get_ident() == thread and isinstance(x, torch.Tensor)) or bool(is_fake(x))

    vars(library)["is_fake_tensor"] = is_recorded
    try:
        yield
    finally:
        vars(library)["is_fake_tensor"] = is_fake
