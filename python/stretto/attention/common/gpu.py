"""Paged and block-sparse attention in the CUDA kernels. `plain` is each one's form in PyTorch's operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import modes
from stretto.attention.common.dense import UNBOUNDED, Options, Result
from stretto.attention.common.pages import Batch, Pages
from stretto.base.calls import capsule
from stretto.runtime.agreement import tolerance_of
from stretto.runtime.cuda import library, self_check

MAX_HEAD_SIZE = 128
_RUN = 8  # elements that a thread loads at once


def has_kernels(query: Tensor, value: Tensor) -> bool:
    """For this device, dtype and these head sizes."""
    return (
        not query.is_cpu
        and query.dtype in (torch.float16, torch.bfloat16)
        and all(0 < each.shape[-1] <= MAX_HEAD_SIZE and not each.shape[-1] % _RUN for each in (query, value))
        and library.why_unavailable(query.device) is None
    )


def kernels_can_take(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> bool:
    return (
        has_kernels(query, value)
        and key.dtype in (query.dtype, torch.int8)
        and query.numel() * value.numel() > 0
        and modes.are_plain((query, key, value, *others), on_cpu=False)
    )


def has_aligned_rows(tensor: Tensor) -> bool:
    steps = (step for step, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1)
    return tensor.stride(-1) == 1 and not any(
        each % _RUN for each in (tensor.data_ptr() // tensor.itemsize, *steps)
    )


def _rows(tensor: Tensor) -> Tensor:
    return tensor if has_aligned_rows(tensor) else library.dense(tensor)


def _indices(tensor: Tensor, device: torch.device) -> Tensor:
    return library.dense(tensor.to(device, torch.int32))


def attend_pages(
    query: Tensor,
    pages: Pages,
    batch: Batch,
    sinks: list[Tensor],
    options: Options,
    plain: Callable[[], Result],
) -> Result:
    """The cache's rows are aligned. `sinks` holds those of `options` in float32, if it has any."""
    device, (tokens, heads, _) = query.device, query.shape
    on_cpu = Batch(*(each.cpu() for each in batch))
    _core.check_page_table(on_cpu.capsules(), tokens, len(pages.keys), pages.keys.shape[1], False)
    most = int(on_cpu.query_starts.diff().max()), int(on_cpu.lengths.max())
    wanted = 1 + options.return_lse

    def fast() -> list[Tensor]:
        results = [
            query.new_empty(tokens, heads, pages.values.shape[3]),
            query.new_empty(heads, tokens, dtype=torch.float32),
        ]
        library.call(
            "attend_pages",
            [
                _rows(query),
                *pages[:2],
                *(_indices(each, device) for each in batch),
                *results,
                *pages.tensors()[2:],
                *map(library.dense, sinks),
            ],  # type: ignore[list-item]
            *(most, (options.left, options.right), options.scale, options.softcap),
            lambda size: capsule(query.new_empty(size, dtype=torch.uint8)),
        )
        return results[:wanted]

    features = (
        options.left == UNBOUNDED,
        options.right == UNBOUNDED,
        not options.softcap,
        options.sinks is None,
        wanted,
    )
    sizes = tuple(each.bit_length() for each in (len(batch.lengths), *most))
    kind = query.dtype, pages.keys.dtype, heads, pages.keys.shape[1:], pages.values.shape[3], features, sizes
    output, *lse = self_check.checked(
        device,
        "paged_attention",
        kind,
        fast,
        lambda: [t for t in plain() if t is not None],
        tolerance_of([query.dtype]),
    )
    return output, lse[0] if lse else None


def attend_blocks(
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor,
    blocks: tuple[Tensor, Tensor],
    scale: float,
    shared: range,
    plain: Callable[[], Tensor],
) -> Tensor:
    """As `gathering.attend_blocks`."""
    query, _, value = operands
    device = query.device

    def fast() -> list[Tensor]:
        output = query.new_empty(len(query), shared.start or query.shape[1], value.shape[2])
        tensors = [
            *map(_rows, operands),
            library.dense(mask),
            *(_indices(each, device) for each in blocks),
            output,
        ]
        library.call("attend_blocks", tensors, (shared.start, shared.stop), scale)
        return [output]

    kind = query.dtype, *(each.shape for each in (*operands, *blocks)), bool(shared)
    return self_check.checked(device, "sparse_attention", kind, fast, lambda: [plain()])[0]
