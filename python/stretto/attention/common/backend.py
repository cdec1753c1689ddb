"""What every backend declares."""

from enum import Enum
from typing import Any, ClassVar

import torch

# The feature that each argument of a dense call needs, unless it has its default.
FEATURE_OF = {
    "attn_mask": "mask",
    "is_causal": "causal",
    "enable_gqa": "gqa",
    "window": "window",
    "softcap": "softcap",
    "sinks": "sinks",
    "align": "align",
    "return_lse": "lse",
}
DENSE_FEATURES = frozenset({*FEATURE_OF.values(), "packed"})


class AttentionBackend(str, Enum):
    """The backends that come with Stretto. Their names do as well, wherever one is asked for."""

    NATIVE = "native"
    FLASH = "flash"
    BLOCK = "block"
    SLIDING_TILE = "sliding_tile"
    VIDEO_SPARSE = "video_sparse"
    SAGE = "sage"

    def __str__(self) -> str:
        return self.value


class Attention:
    """Make one without arguments, and call it with tensors."""

    name: ClassVar[str]
    lossy: ClassVar[bool] = False
    """Whether it differs from exact attention by more than rounding. Such a one is never chosen unasked."""
    paged: ClassVar[bool] = False
    """Whether it takes a paged cache in place of keys and values. Such a one is never chosen unasked."""
    needs_grid: ClassVar[bool] = False
    """Whether it has to be told the video's grid of tokens. Such a one is never chosen unasked."""
    features: ClassVar[frozenset[str]] = frozenset()
    """Those of mask, causal, gqa, window, softcap, sinks, align, lse, packed and text that it has."""
    device_types: ClassVar[tuple[str, ...] | None] = None
    """None for any."""
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    max_head_size: ClassVar[int | None] = None

    @classmethod
    def why_unsupported(cls, device_type: str, head_size: int, dtype: torch.dtype) -> str | None:
        if cls.device_types is not None and device_type not in cls.device_types:
            return f"it runs on {', '.join(cls.device_types)}, not on {device_type}"
        if dtype not in cls.dtypes:
            return f"it takes {', '.join(map(str, cls.dtypes))}, not {dtype}"
        if cls.max_head_size is not None and head_size > cls.max_head_size:
            return f"it takes heads of up to {cls.max_head_size}, not {head_size}"
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _require_support(self, query: torch.Tensor) -> None:
        if not isinstance(query, torch.Tensor):
            raise TypeError(f"query must be a tensor; got {type(query).__name__}")
        if query.dim() < 2:
            raise ValueError(f"query must have at least 2 dimensions; got shape {list(query.shape)}")
        if reason := self.why_unsupported(query.device.type, query.shape[-1], query.dtype):
            raise ValueError(f"{self.name} attention cannot take this query: {reason}")
