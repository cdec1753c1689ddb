"""The core's block allocator, with the memory of each layer."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.utils.dlpack import from_dlpack

from stretto import _core
from stretto.attention.common import checks
from stretto.attention.common.pages import DTYPES, Batch, Pages

MAX_BLOCKS = 1 << 26  # the allocator's limits
MAX_BLOCK_SIZE = 1 << 20


def bounded(name: str, value: object, least: int, most: int) -> int:
    number = checks.whole_number(name, value, least)
    if number > most:
        raise ValueError(f"{name} must be at most {most}; got {number}")
    return number


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}; got {dtype!r}")


class Pool:
    def __init__(self, blocks: int | None, block_size: int) -> None:
        """Without a number of blocks, it grows as it has to."""
        self._grows = blocks is None
        self.allocator = _core.BlockAllocator(
            0 if blocks is None else bounded("blocks", blocks, 1, MAX_BLOCKS),
            bounded("block_size", block_size, 1, MAX_BLOCK_SIZE),
        )
        self.layers: dict[int, Pages] = {}

    def add_layer(
        self, index: int, heads: int, sizes: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers[index] = self._allocate(self.allocator.blocks, heads, sizes, dtype, device)

    def extend(self, sequences: Sequence[int], counts: Sequence[int]) -> Batch:
        """Makes room for the new tokens of all these sequences, or raises and changes nothing."""
        allocator = self.allocator
        if (
            self._grows
            and (lacking := allocator.blocks_needed(sequences, counts) - allocator.free_blocks) > 0
        ):
            self._grow(min(MAX_BLOCKS, 2 * (allocator.blocks + lacking)))
        if copies := allocator.extend(sequences, counts):
            pairs = torch.tensor(copies, device="cpu").T
            for pages in self.layers.values():
                sources, targets = pairs.to(pages.keys.device)
                for each in pages.tensors():
                    each.index_copy_(0, targets, each.index_select(0, sources))
        return Batch(
            self.table(sequences),
            torch.tensor([0, *accumulate(counts)], dtype=torch.int64, device="cpu"),
            torch.tensor([allocator.length(each) for each in sequences], dtype=torch.int64, device="cpu"),
        )

    def table(self, sequences: Sequence[int]) -> torch.Tensor:
        return from_dlpack(self.allocator.table(sequences))

    def _grow(self, blocks: int) -> None:
        """A layer at a time, so that the old and the new cache never both exist."""
        used = self.allocator.blocks
        for index, old in self.layers.items():
            _, _, heads, size = old.keys.shape
            new = self._allocate(blocks, heads, (size, old.values.shape[3]), old.keys.dtype, old.keys.device)
            for target, source in zip(new.tensors(), old.tensors(), strict=True):
                target[:used] = source[:used]
            self.layers[index] = new
        self.allocator.grow(blocks)

    def _allocate(
        self, blocks: int, heads: int, sizes: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> Pages:
        shape = (blocks, self.allocator.block_size, heads)
        try:
            return Pages.empty(shape, sizes, dtype, device)
        except MemoryError:
            raise MemoryError(
                f"there is no memory for a cache of {blocks} blocks of {shape[1]} tokens; use fewer blocks, "
                "or a smaller dtype"
            ) from None
