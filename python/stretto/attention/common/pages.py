"""The tensors of a paged cache, and the tables that say which tokens lie where."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from stretto import _core
from stretto.attention.common import checks
from stretto.base.calls import capsule

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
_DIMENSIONS = ("blocks", "block size", "key heads", "head size")
_HUGE_PAGE = 2 << 20


class Pages(NamedTuple):
    """One layer's cache. Only an int8 one has scales."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    @staticmethod
    def empty(
        shape: tuple[int, int, int], sizes: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> "Pages":
        """`shape` is blocks, block size and key heads; `sizes` are those of a key and of a value."""
        scales = [_empty(shape, torch.float32, device) for _ in sizes if dtype is torch.int8]
        keys, values = (_empty((*shape, size), dtype, device) for size in sizes)
        return Pages(keys, values, *scales)

    def tensors(self) -> list[Tensor]:
        return [each for each in self if each is not None]

    def check(self, device: torch.device) -> None:
        for name, each in (("key_cache", self.keys), ("value_cache", self.values)):
            checks.tensor(name, each, _DIMENSIONS)
            if each.dtype not in DTYPES or each.device != device or 0 in each.shape[1:]:
                raise ValueError(
                    f"{name} must be of a float type or int8, on {device}, with blocks that are not empty; "
                    f"got {each.dtype} of shape {list(each.shape)} on {each.device}"
                )
        shape, dtype = self.keys.shape[:3], self.keys.dtype
        if self.values.dtype != dtype:
            raise ValueError(f"value_cache must be {dtype}, as key_cache is; got {self.values.dtype}")
        if self.values.shape[:3] != shape:
            raise ValueError(
                f"value_cache must begin as key_cache, {list(shape)}; got shape {list(self.values.shape)}"
            )
        for name, scales in (("key_scales", self.key_scales), ("value_scales", self.value_scales)):
            if (scales is not None) != (dtype is torch.int8):
                raise ValueError(
                    f"{name} must be given with an int8 cache, and with no other; "
                    f"got {'none' if scales is None else 'them'} with {dtype}"
                )
            if scales is None:
                continue
            checks.tensor(name, scales)
            if (scales.dtype, scales.shape, scales.device) != (torch.float32, shape, device):
                raise ValueError(
                    f"{name} must be torch.float32 of shape {list(shape)} on {device}; "
                    f"got {scales.dtype} of shape {list(scales.shape)} on {scales.device}"
                )

    def check_new(self, key: Tensor, value: Tensor, tokens: int) -> None:
        for name, each, cache in (("key", key, self.keys), ("value", value, self.values)):
            checks.tensor(name, each)
            shape = (tokens, *cache.shape[2:])
            if each.shape != shape or each.dtype not in DTYPES[:-1] or each.device != cache.device:
                raise ValueError(
                    f"{name} must be floats of [tokens, key heads, head size], {list(shape)}, "
                    f"on {cache.device}; got {each.dtype} of shape {list(each.shape)} on {each.device}"
                )


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In huge pages where the system has them: decoding reads those about a quarter faster."""
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):  # so that it can be written in any mode
        if device.type != "cpu" or size < _HUGE_PAGE:
            return torch.empty(shape, dtype=dtype, device=device)
        return from_dlpack(_core.allocate_pages(size)).view(dtype).view(shape)


class Batch(NamedTuple):
    block_table: Tensor
    query_starts: Tensor
    lengths: Tensor

    def check(self) -> None:
        """The core checks their shapes and values."""
        for name, each in zip(self._fields, self, strict=True):
            checks.tensor(name, each)
            if each.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} must be of int32 or int64; got {each.dtype}")

    def capsules(self) -> list[Any]:
        return [capsule(each.cpu()) for each in self]
