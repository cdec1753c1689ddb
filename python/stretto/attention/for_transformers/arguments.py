"""What becomes of an argument that Stretto's attention does not take.

A model passes all of its own spare arguments down to its attention, which may ignore them. Those that the
layer adds itself matter.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

# For FlashAttention. Every other implementation gets a mask that says the same.
_HINTS = frozenset(
    {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids", "deterministic"}
)
_CACHE_ARGUMENTS = frozenset({"cache_position", "use_cache"})


@functools.cache
def _own_attention(layer: type) -> tuple[Callable[..., Any] | None, frozenset[str]]:
    """The layer's eager attention, and the names that it takes."""
    home = sys.modules.get(getattr(layer, "forward", layer).__module__)
    own = getattr(home, "eager_attention_forward", None)
    return own, frozenset(inspect.signature(own).parameters if own else ())


@functools.cache
def _keywords(layer: type) -> frozenset[str] | None:
    """Those that the layer's code passes anywhere, or None if that cannot be read."""
    try:
        source = inspect.getsource(layer.forward)  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):
        return None
    return frozenset(re.findall(r"""(\w+)(?:=|["']\] = |["']: )""", source))


def own_attention_for(layer: type, given: Mapping[str, Any], has_mask: bool) -> Callable[..., Any] | None:
    """The layer's eager attention, if it takes one of the arguments. Refuses any that would be lost."""
    names = {name for name, value in given.items() if value is not None} - _HINTS - _CACHE_ARGUMENTS
    if has_mask:
        names.discard("indices")  # of the keys that DeepSeek's sparse attention chose, as the mask shows
    if not names:
        return None
    own, taken = _own_attention(layer)
    added = _keywords(layer)
    if lost := sorted((names if added is None else names & added) - taken):
        raise ValueError(
            f'attn_implementation="stretto" cannot honour {", ".join(lost)}, which {layer.__name__} gives '
            'its attention; use "sdpa" or "eager"'
        )
    return own if names & taken else None
