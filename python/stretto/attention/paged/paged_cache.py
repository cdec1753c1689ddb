"""A paged cache that keeps its own tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto import _core
from stretto.attention.common import checks
from stretto.attention.common.pages import Batch
from stretto.attention.paged import pool
from stretto.attention.paged.block import BlockAttention

_MAX_ID = 2**63 - 1
_MAX_TOKENS = 1 << 30
_MAX_SIZE = 1 << 14  # of layers, of heads, and of a head
_block = BlockAttention()


class PagedCache:
    """Keys and values of many sequences, for the layers of one model. A sequence is a number from `add`.

    A step is one `extend`, then one `attend` for each layer. Calls must not overlap.
    """

    def __init__(
        self,
        blocks: int,
        *,
        key_heads: int,
        head_size: int,
        layers: int = 1,
        block_size: int = 16,
        value_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        """`dtype` is the cache's own: a float type, or torch.int8. Blocks take memory once they are used."""
        self._pool = pool.Pool(checks.whole_number("blocks", blocks, 1), block_size)
        self._allocator = self._pool.allocator
        heads = pool.bounded("key_heads", key_heads, 1, _MAX_SIZE)
        size = pool.bounded("head_size", head_size, 1, _MAX_SIZE)
        sizes = size, size if value_size is None else pool.bounded("value_size", value_size, 1, _MAX_SIZE)
        count = pool.bounded("layers", layers, 1, _MAX_SIZE)
        pool.check_dtype(dtype)
        device = torch.device(device)
        if device.type == "cpu":  # the system would promise each layer its share, and end the process later
            _require_memory(count * blocks * block_size * heads * sum(sizes) * dtype.itemsize)
        for index in range(count):
            self._pool.add_layer(index, heads, sizes, dtype, device)
        self._step: Batch | None = None
        self._tokens = 0
        self._members: set[int] = set()
        self._growing: list[int] = []  # the members with new tokens
        self._waiting: set[int] = set()  # the layers that have not written the step's tokens
        self._written: dict[
            int, int
        ] = {}  # of sequences with tokens that some layer lacks, the length before

    @property
    def free_blocks(self) -> int:
        """Those that no sequence holds. Published ones among them are overwritten last."""
        return self._allocator.free_blocks

    def length(self, sequence: int) -> int:
        return self._allocator.length(_id(sequence))

    def add(self, prompt: Sequence[int] | Tensor = ()) -> int:
        """Starts a sequence with the published blocks that the token ids of `prompt` begin with.

        `length` then says how many tokens it has, and so which remain to be computed: at least the last.
        """
        return self._allocator.add(_token_ids("prompt", prompt))

    def fork(self, sequence: int) -> int:
        """Starts a sequence that shares this one's blocks, until either writes into one."""
        child = self._allocator.fork(self._whole(sequence))
        self._leave_step(sequence)
        return child

    def extend(self, counts: Mapping[int, int]) -> None:
        """Begins a step, in which each of these sequences gets so many new tokens.

        Raises CacheFullError, and changes nothing, if they do not all fit.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(
                f"counts must map sequences to numbers of new tokens; got {type(counts).__name__}"
            )
        sequences = [self._whole(each) for each in counts]
        numbers = [pool.bounded("each of counts", each, 0, _MAX_TOKENS) for each in counts.values()]
        before = {each: self.length(each) for each, n in zip(sequences, numbers, strict=True) if n}
        self._step = self._pool.extend(sequences, numbers)
        self._tokens, self._waiting, self._growing = sum(numbers), set(self._pool.layers), list(before)
        self._written.update(before)
        self._members = set(sequences)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, layer: int = 0, **options: Any) -> Any:
        """Stores the step's keys and values in the layer, and attends from its queries.

        Tensors are [tokens, heads, head size], with the sequences in the order that `extend` was given. The
        options are those of the `block` backend.
        """
        pages = self._pool.layers[pool.bounded("layer", layer, 0, len(self._pool.layers) - 1)]
        if self._step is None:
            raise RuntimeError(
                "attend needs a step: call extend first, and again after changing its sequences"
            )
        pages.check_new(key, value, self._tokens)
        if torch.is_grad_enabled() and (key.requires_grad or value.requires_grad):
            raise RuntimeError("a paged cache keeps no gradients; call it under torch.no_grad()")
        arguments = (pages.keys, pages.values, *self._step)
        _block.write(key, value, *arguments, key_scales=pages.key_scales, value_scales=pages.value_scales)
        if self._waiting == {layer}:
            for each in self._growing:
                del self._written[each]
        self._waiting.discard(layer)
        return _block(
            query, *arguments, key_scales=pages.key_scales, value_scales=pages.value_scales, **options
        )

    def publish(self, sequence: int, tokens: Sequence[int] | Tensor) -> None:
        """States the token ids that the sequence begins with, so that `add` can reuse their whole blocks.

        They stay available after the sequence is released, until their room is needed.
        """
        self._allocator.publish(self._whole(sequence), _token_ids("tokens", tokens))
        self._leave_step(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        self._allocator.truncate(_id(sequence), pool.bounded("length", length, 0, _MAX_ID))
        if length <= self._written.get(sequence, -1):
            del self._written[sequence]
        self._leave_step(sequence)

    def release(self, sequence: int) -> None:
        self._allocator.release(_id(sequence))
        self._written.pop(sequence, None)
        self._leave_step(sequence)

    def _leave_step(self, sequence: int) -> None:
        """The step's table may now name blocks that are someone else's."""
        if sequence in self._members:
            self._step = None

    def _whole(self, sequence: int) -> int:
        """Stale slots must not be read, so a step that was left unfinished has to be taken back."""
        sequence = _id(sequence)
        if sequence in self._written:
            raise RuntimeError(
                f"sequence {sequence} has new tokens that not every layer has stored; call attend for each "
                f"layer, or truncate({sequence}, {self._written[sequence]}) to give them up"
            )
        return sequence


def _id(sequence: object) -> int:
    return pool.bounded("sequence", sequence, 0, _MAX_ID)


def _token_ids(name: str, tokens: object) -> tuple[int, ...]:
    ids = checks.whole_numbers(name, tokens, None, 0)
    pool.bounded(f"each of {name}", max(ids, default=0), 0, _MAX_ID)
    return ids


def _require_memory(size: int) -> None:
    try:
        _core.require_memory(min(size, _MAX_ID))
    except MemoryError:
        raise MemoryError(
            f"the cache would take {size >> 20} MiB, which is more than is available; use fewer blocks, or a "
            "narrower dtype"
        ) from None
