"""A padded batch, as transformers sees it, kept as sequences without padding.

A cache is handed new keys before anyone shows it the mask. So an `Update` waits for the attention function,
which knows the padding, and the first one of a forward pass begins a `Step` for all layers.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stretto.attention.common import dense
from stretto.attention.common.pages import Batch
from stretto.attention.paged import block, page_gathering, pool
from stretto.base.log import logger

# Rows that agree to this much of their largest element, in every layer, differ only in float32's rounding.
_TWIN_TOLERANCE = 1e-5


@dataclass
class Step:
    start: int  # columns before it
    batch: Batch
    picks: tuple[Tensor, ...] | None  # the rows and columns of its real tokens, unless all are
    # Whether a mask, which is kept so that its id stays its own, is what the pages give under a window.
    verdicts: dict[tuple[int, int | None], tuple[Tensor, bool]] = field(default_factory=dict)

    def packed(self, tensor: Tensor) -> Tensor:
        """From [batch, heads, tokens, size] to [real tokens, heads, size]."""
        tensor = tensor.transpose(1, 2)
        return tensor.flatten(0, 1) if self.picks is None else tensor[self.picks]


class Rows:
    def __init__(self, blocks: int | None, block_size: int, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            pool.check_dtype(dtype)
        self.pool = pool.Pool(blocks, block_size)
        self.dtype = dtype
        self.sequences: list[int] = []
        self.columns = 0
        self.real: Tensor | None = None  # [rows, columns], unless there is no padding
        self.written: dict[int, int] = {}  # each layer's columns
        self.dtypes: dict[
            int, tuple[torch.dtype, torch.dtype]
        ] = {}  # of each layer's keys and values, as given
        self.twins: list[int] = []  # rows that have so far been the same as the one before
        self.step: Step | None = None
        self.pending: Update | None = None

    def settle(self) -> None:
        """Stores an update that no attention has taken."""
        if self.pending is not None:
            self.pending.store(None)

    def begin_step(self, rows: int, count: int, mask: Tensor | None) -> Step:
        allocator = self.pool.allocator
        if self.columns == 0:
            self.select([])
            self.sequences, self.twins = [allocator.add(()) for _ in range(rows)], list(range(1, rows))
        for row in self.twins if self.columns else ():
            old, self.sequences[row] = self.sequences[row], allocator.fork(self.sequences[row - 1])
            allocator.release(old)
        new = _real_tokens(mask, rows, self.columns, count)
        batch = self.pool.extend(self.sequences, [count] * rows if new is None else new.sum(1).tolist())
        if new is not None:
            old_real = new.new_ones(rows, self.columns) if self.real is None else self.real.to(new.device)
            self.real = torch.cat([old_real, new], 1)
            alike = (new[1:] == new[:-1]).all(1).tolist()
            self.twins = [row for row in self.twins if alike[row - 1]]
        elif self.real is not None:
            self.real = torch.nn.functional.pad(self.real, (0, count), value=True)
        self.step = Step(self.columns, batch, None if new is None else new.cpu().nonzero(as_tuple=True))
        self.columns += count
        return self.step

    def keep_twins(self, tensor: Tensor) -> None:
        """`generate` repeats a prompt for each returned sequence, and tells the cache nothing of that."""
        if self.twins and tensor.numel():
            rows = torch.tensor(self.twins, device=tensor.device)
            mine, above = tensor[rows].flatten(1), tensor[rows - 1].flatten(1)
            alike = (mine - above).abs().amax(1) <= _TWIN_TOLERANCE * torch.minimum(
                mine.abs(), above.abs()
            ).amax(1)
            self.twins = rows[alike].tolist()

    def select(self, rows: list[int]) -> None:
        """Row i becomes what row rows[i] was. Nothing is copied."""
        allocator = self.pool.allocator
        old, self.sequences = self.sequences, [allocator.fork(self.sequences[row]) for row in rows]
        for sequence in old:
            allocator.release(sequence)
        self.real = None if self.real is None or not rows else self.real[rows]
        self.step, self.twins = None, []

    def crop(self, columns: int) -> None:
        if columns >= self.columns:
            return
        lengths = [columns] * len(self.sequences)
        if self.real is not None:
            self.real = self.real[:, :columns]
            lengths = self.real.sum(1).tolist()
        for sequence, length in zip(self.sequences, lengths, strict=True):
            self.pool.allocator.truncate(sequence, length)
        if min(lengths, default=columns) == columns:
            self.real = None
        self.written = {layer: min(each, columns) for layer, each in self.written.items()}
        self.columns, self.step = columns, None

    def gather(self, layer: int) -> tuple[Tensor, Tensor]:
        """[rows, key heads, columns, size], with zeros for the padding."""
        pages, columns = self.pool.layers[layer], self.written[layer]
        device, dtypes = pages.keys.device, self.dtypes[layer]
        table = self.pool.table(self.sequences).to(device)
        if table.numel() == 0:
            shape = (len(table), pages.keys.shape[2], columns)
            key, value = (each.new_zeros(*shape, each.shape[3]) for each in (pages.keys, pages.values))
        elif self.real is None:
            tokens = torch.arange(columns, device=device).expand(len(table), -1)
            key, value = page_gathering.read(pages, table, tokens, torch.promote_types(*dtypes))
        else:
            real = self.real[:, :columns].to(device)
            found = page_gathering.read(
                pages, table, (real.cumsum(1) - 1).clamp(min=0), torch.promote_types(*dtypes)
            )
            key, value = (each.masked_fill(~real[:, None, :, None], 0) for each in found)
        return key.to(dtypes[0]).contiguous(), value.to(dtypes[1]).contiguous()


def _is_boolean(mask: Tensor | None, rows: int, count: int, columns: int) -> bool:
    shapes = ((rows, 1, count, columns), (1, 1, count, columns))
    return mask is not None and mask.dtype is torch.bool and mask.shape in shapes


def _real_tokens(mask: Tensor | None, rows: int, start: int, count: int) -> Tensor | None:
    """Padding is the new tokens that no query sees. None if there is none."""
    if mask is None or not _is_boolean(mask, rows, count, start + count):
        return None
    real = mask[:, 0, :, start:].any(1)
    return None if real.all() else real.expand(rows, count)


@functools.cache
def _report(reason: str) -> None:
    logger.info("The paged cache is gathered for each call, because %s", reason)


class Update:
    """One layer's new keys and values, [rows, key heads, tokens, size]."""

    def __init__(self, rows: Rows, layer: int, key: Tensor, value: Tensor) -> None:
        self._rows, self._layer = rows, layer
        self._new: tuple[Tensor, Tensor] | None = (key, value)
        self._step: Step | None = None
        self._gathered: tuple[Tensor, Tensor] | None = None
        self._start = rows.written.get(layer, 0)
        self.end = self._start + key.shape[2]
        self._check(key, value)

    def _check(self, key: Tensor, value: Tensor) -> None:
        rows, step = self._rows, self._rows.step
        if torch.is_grad_enabled() and (key.requires_grad or value.requires_grad):
            raise RuntimeError("a paged cache keeps no gradients; call the model under torch.no_grad()")
        if rows.columns and len(key) != len(rows.sequences):
            raise ValueError(
                f"the batch must have the cache's {len(rows.sequences)} rows; got {len(key)}. Use a new "
                "cache, reset() this one, or repeat its rows with batch_repeat_interleave"
            )
        joins = step is not None and (self._start, self.end) == (step.start, rows.columns)
        if not joins and (
            self._start != rows.columns or min(rows.written.values(), default=0) != rows.columns
        ):
            whole = min([self._start, *rows.written.values()])
            raise RuntimeError(
                f"every layer of a paged cache must hold the same tokens; some have {whole}, and others "
                f"{rows.columns}. If a forward pass was interrupted, crop({whole}) takes it back"
            )
        if pages := rows.pool.layers.get(self._layer):
            held = [(*each.shape[2:], each.device) for each in (pages.keys, pages.values)]
            if (given := [(each.shape[1], each.shape[3], each.device) for each in (key, value)]) != held:
                raise ValueError(
                    f"layer {self._layer} must get the heads, head sizes and device that it had, {held}; "
                    f"got {given}. Use a new cache for another model"
                )

    def store(self, mask: Tensor | None) -> None:
        if self._new is None:
            return
        (key, value), self._new = self._new, None
        rows, layer = self._rows, self._layer
        rows.pending = None  # a full cache drops it
        if layer not in rows.pool.layers:
            sizes = key.shape[3], value.shape[3]
            rows.pool.add_layer(layer, key.shape[1], sizes, rows.dtype or key.dtype, key.device)
        step = rows.step
        if step is None or self._start == rows.columns:
            step = rows.begin_step(len(key), key.shape[2], mask)
        block.write(step.packed(key), step.packed(value), rows.pool.layers[layer], step.batch)
        rows.keep_twins(key)
        rows.keep_twins(value)
        rows.written[layer], rows.dtypes[layer], self._step = self.end, (key.dtype, value.dtype), step

    def _current_step(self) -> Step:
        if self._step is None or self._step is not self._rows.step:
            raise RuntimeError(
                "these keys and values are of an earlier forward pass; the paged cache has changed"
            )
        return self._step

    def attend(
        self, query: Tensor, mask: Tensor | None, is_causal: bool, window: int | None, options: dict[str, Any]
    ) -> Tensor | None:
        """[rows, tokens, heads, size], from the pages in place; or None if they cannot give this mask."""
        rows, step = self._rows, self._current_step()
        batch, heads, count, _ = query.shape
        if self._gathered is not None or (batch, count) != (len(rows.sequences), self.end - self._start):
            return _report("the model works on the keys itself")
        if mask is None:
            if rows.real is not None or (is_causal and step.start):
                return _report("it has no mask")
            window = None
        else:
            if (verdict := step.verdicts.get((id(mask), window))) is None:
                verdict = step.verdicts[id(mask), window] = mask, self._is_causal(mask, window)
            if not verdict[1]:
                return _report("its mask is more than causality, a window and padding")
        pages, sinks = rows.pool.layers[self._layer], options["sinks"]
        checked = dense.read_options(
            query,
            is_causal or mask is not None,
            options["scale"],
            None if window is None else (window - 1, 0),
            options["softcap"],
            sinks,
            "bottom_right",
            False,
        )
        packed, _ = block.attend(step.packed(query), pages, step.batch, checked)
        if step.picks is None:
            return packed.view(batch, count, heads, packed.shape[-1])
        output = packed.new_zeros(batch, count, heads, packed.shape[-1])
        output[step.picks] = packed
        return output

    def _is_causal(self, mask: Tensor, window: int | None) -> bool:
        """Whether real tokens see the real ones before them, within the window, and padding sees nothing."""
        rows, start = self._rows, self._start
        if not _is_boolean(mask, len(rows.sequences), self.end - start, self.end):
            return False
        real = mask.new_ones(1, self.end) if rows.real is None else rows.real.to(mask.device)
        ranks = real.cumsum(1)
        keys, queries = ranks[:, None], ranks[:, start:, None]
        expected = (keys <= queries) & real[:, None] & real[:, start:, None]
        if window is not None:
            expected &= keys > queries - window
        return bool((mask[:, 0] == expected).all())

    def check_padding_is_hidden(self, mask: Tensor | None) -> None:
        real = self._rows.real
        if real is None:
            return
        if mask is not None:
            visible = mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min / 2
            if not (visible[..., : self.end] & ~real[:, None, None].to(mask.device)).any():
                return
        raise ValueError(
            "attention_mask must hide the tokens that it hid before, since the paged cache dropped them as "
            "padding; got one that shows some"
        )

    def gathered(self) -> tuple[Tensor, Tensor]:
        if self._gathered is None:
            self.store(None)
            self._current_step()
            self._gathered = self._rows.gather(self._layer)
        return self._gathered
