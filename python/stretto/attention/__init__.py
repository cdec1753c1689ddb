"""Attention backends behind one interface. docs/attention.md describes them."""

from typing import TYPE_CHECKING, Any

from stretto._core import CacheFullError
from stretto.attention.common.backend import Attention, AttentionBackend
from stretto.attention.common.merging import merge
from stretto.attention.config import AttentionConfig
from stretto.attention.for_transformers import register
from stretto.attention.functional import scaled_dot_product_attention
from stretto.attention.paged.paged_cache import PagedCache
from stretto.attention.parallel.functions import ring_attention, ulysses_attention
from stretto.attention.registry import add_backend, get_backend
from stretto.attention.sparse.gates import load_gates

if TYPE_CHECKING:
    from stretto.attention.for_transformers.cache import TransformersCache as TransformersCache

__all__ = [
    "Attention",
    "AttentionBackend",
    "AttentionConfig",
    "CacheFullError",
    "PagedCache",
    "add_backend",
    "get_backend",
    "load_gates",
    "merge",
    "register",
    "ring_attention",
    "scaled_dot_product_attention",
    "ulysses_attention",
]


def __getattr__(name: str) -> Any:
    """`TransformersCache` imports transformers, so it is left out of `__all__`."""
    if name != "TransformersCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stretto.attention.for_transformers.cache import TransformersCache

    return TransformersCache
