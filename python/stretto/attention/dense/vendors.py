"""The flash-attn and SageAttention packages, as `flash` and `sage` on a GPU.

Whatever a package lacks, or would compute by another convention, goes to PyTorch.
"""

import functools
import importlib
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

from stretto.attention.common.dense import UNBOUNDED, Options, Result
from stretto.attention.dense.native import NativeAttention
from stretto.capture.trace import thread_state


@functools.cache
def load(name: str) -> ModuleType | str:
    """The package, or why it cannot be used. One that was built for another torch fails in many ways."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return "is not installed"
        return f"fails to import ({type(error).__name__}: {error})"


class _Vendor(NativeAttention):
    device_types = ("cuda",)
    dtypes = (torch.float16, torch.bfloat16)
    _module: ClassVar[str]
    _package: ClassVar[str]
    _least_version: ClassVar[tuple[int, ...]] = ()

    @classmethod
    def why_unsupported(cls, device_type: str, head_size: int, dtype: torch.dtype) -> str | None:
        if reason := super().why_unsupported(device_type, head_size, dtype):
            return reason
        found = load(cls._module)
        if isinstance(found, str):
            return f"the package {cls._package} {found}"
        version = str(getattr(found, "__version__", ""))
        if tuple(int(each) for each in version.split(".")[:2] if each.isdigit()) < cls._least_version:
            return f"it needs {cls._package} {'.'.join(map(str, cls._least_version))} or later, not {version}"
        return None

    def _can_take(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> bool:
        """Both need NVIDIA's Ampere or later. Only outputs have gradients in flash-attn, and none in Sage."""
        if thread_state.find_observer() is not None:
            return False
        if (
            query.is_cuda
            and not torch.version.hip
            and torch.cuda.get_device_capability(query.device) < (8, 0)
        ):
            return False
        if options.return_lse and _needs_gradients(query, key, value):
            return False
        is_empty = query.numel() == 0 or key.numel() == 0
        return (
            not is_empty and value.shape[-1] == key.shape[-1] and options.sinks is None and options.scale > 0
        )


def _needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class GpuFlashAttention(_Vendor):
    """flash-attn takes [batch, tokens, heads, size], aligns bottom-right, and has +inf for an empty lse."""

    name = "flash"
    _module, _package = "flash_attn", "flash-attn"
    _least_version = (2, 7)  # has the soft cap and an unpadded lse, and gives the lse without dropout
    max_head_size = 256

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
    ) -> Result:
        is_bounded = (options.left, options.right) != (UNBOUNDED, UNBOUNDED)
        is_misaligned = is_bounded and not options.bottom_right and query.shape[2] != key.shape[2]
        if mask is not None or is_misaligned or not self._can_take(query, key, value, options):
            return super()._attend(query, key, value, mask, options)
        if not _reads_window_alike(options, query.shape[2], key.shape[2]):
            return super()._attend(query, key, value, mask, options)
        output, lse = self._call("flash_attn_func", [x.transpose(1, 2) for x in (query, key, value)], options)
        return output.transpose(1, 2), lse

    def _attend_packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_starts: Sequence[int],
        key_starts: Sequence[int],
        options: Options,
    ) -> Result:
        starts = (query_starts, key_starts)
        longest = [max(map(operator.sub, each[1:], each), default=0) for each in starts]
        if not (self._can_take(query, key, value, options) and _reads_window_alike(options, *longest)):
            return super()._attend_packed(query, key, value, query_starts, key_starts, options)
        offsets = [torch.tensor(each, dtype=torch.int32, device=query.device) for each in starts]
        return self._call("flash_attn_varlen_func", [query, key, value], options, *offsets, *longest)

    def _call(self, function: str, operands: list[Tensor], options: Options, *more: object) -> Result:
        result = getattr(load(self._module), function)(
            *map(_unit_stride, operands),
            *more,
            softmax_scale=options.scale,
            causal=options.right == 0,
            window_size=(options.left, options.right),
            softcap=options.softcap,
            return_attn_probs=options.return_lse,
        )
        if not options.return_lse:
            return result, None
        return result[0], result[1].masked_fill(result[1] == torch.inf, -torch.inf)


def _reads_window_alike(options: Options, queries: int, keys: int) -> bool:
    """flash-attn takes a right side of the keys' length for no bound. With more queries, it is one."""
    return queries <= keys or (options.right < keys and (options.left == UNBOUNDED or options.right >= 0))


class GpuSageAttention(_Vendor):
    """`sageattn` silently ignores a mask, and defines causality only for as many queries as keys."""

    name = "sage"
    lossy = True
    _module, _package = "sageattention", "sageattention"
    max_head_size = 128

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
    ) -> Result:
        is_causal = options.right == 0 and query.shape[2] == key.shape[2]
        is_plain = options.left == UNBOUNDED and (is_causal or options.right == UNBOUNDED)
        if mask is not None or options.softcap or options.return_lse or not is_plain:
            return super()._attend(query, key, value, mask, options)
        if _needs_gradients(query, key, value) or not self._can_take(query, key, value, options):
            return super()._attend(query, key, value, mask, options)
        sageattn = getattr(load(self._module), "sageattn")  # noqa: B009
        # Version 1 smooths the keys in place.
        operands = _unit_stride(query), key.clone(memory_format=torch.contiguous_format), _unit_stride(value)
        return sageattn(*operands, tensor_layout="HND", is_causal=is_causal, sm_scale=options.scale), None
