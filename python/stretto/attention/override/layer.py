"""The self-attention of one block: sparse or dense, on this rank alone or among several."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stretto.attention import registry
from stretto.attention.common.backend import Attention
from stretto.attention.config import options_of
from stretto.attention.override import backends
from stretto.attention.override.backends import Operands, by_token
from stretto.attention.override.call_state import CallState
from stretto.attention.parallel import ring, ulysses
from stretto.attention.parallel.ranks import Ranks, length, shares
from stretto.attention.parallel.ulysses import take
from stretto.base.work import Work
from stretto.capture.replay.override import Call
from stretto.capture.steps import step
from stretto.integrations import denoisers


class SelfAttention:
    """Every rank has all of the text's tokens, and its own of the picture's."""

    def __init__(self, call_state: CallState, call: Call, operands: Operands) -> None:
        assert call_state.architecture is not None
        self._call_state, self._call = call_state, call
        self._index, layer = call_state.attentions[id(call.module)]
        self._text_first = call_state.architecture.text_first
        self._text = operands.query.shape[2] - length(call_state.own)
        self._backend: Attention | None = None  # None leaves it to the model's own attention
        self._sparse: Callable[..., Tensor] | None = None
        self._options: dict[str, Any] = {}
        self._choose(operands)
        gate = denoisers.gate_of(layer.block, call.module)
        if gate is not None and self._sparse is not None and backends.takes_gate(self._sparse):
            states = gate(denoisers.by_name(call.module, call.args, call.kwargs)["hidden_states"])
            heads = states.unflatten(2, (operands.query.shape[1], -1)).transpose(1, 2)
            operands = operands._replace(gate=heads.to(operands.query.dtype))
        self._operands = operands

    def run(self) -> Tensor:
        settings, operands = self._call_state.settings, self._operands
        if self._call_state.spans is None or settings.ranks is None:
            return self._attend(operands, slice(None))
        operands = operands._replace(mask=self._whole_mask(operands.mask))
        ranks, backend = settings.ranks, self._backend
        can_merge = backend is None or ("lse" in backend.features and not backend.needs_grid)
        is_uneven = operands.query.shape[1] % ranks.size != 0  # some ranks would wait for others
        if settings.exchange == "ring" or (settings.exchange is None and can_merge and is_uneven):
            return self._ring(ranks, self._call_state.spans, operands)
        return self._ulysses(ranks, self._call_state.spans, operands)

    def _choose(self, operands: Operands) -> None:
        call_state, config, query = self._call_state, self._call_state.settings.config, operands.query
        if config is None or call_state.is_dense or self._index < config.dense_layers:
            return
        if call_state.settings.needs_grid:
            assert call_state.grid is not None
            backend = self._backend = registry.get_backend(config.backend, query.device)
            self._sparse, self._options = backends.sparse_call(backend, config, self._index, call_state.grid)
        else:
            given = ("attn_mask",) * (operands.mask is not None)
            self._backend = backends.find_dense(config.backend, query, given)
            self._options = options_of(config, self._index) if self._backend else {}

    def _attend(self, operands: Operands, heads: slice) -> Tensor:
        """Over all tokens."""
        options = ulysses.options_for_heads(self._options, heads)
        if self._sparse is not None and (grid := self._call_state.grid) is not None:
            return backends.attend_sparsely(
                self._call, self._sparse, operands, options, grid, self._text_first
            )
        if self._backend is None or backends.is_planned(self._backend):
            return functional.scaled_dot_product_attention(*operands[:4], scale=operands.scale)
        return backends.attend_densely(self._call, self._backend, operands, options)

    def _place(self, span: slice, tokens: int) -> tuple[slice, slice]:
        """Where a span of the picture's `tokens`, and the text, lie in their joint sequence."""
        if self._text_first:
            return slice(self._text + span.start, self._text + span.stop), slice(0, self._text)
        return span, slice(tokens, tokens + self._text)

    def _in_order(self, picture: Any, text: Any) -> list[Any]:
        return [text, picture] if self._text_first else [picture, text]

    def _split(self, tensor: Tensor, dim: int = 2) -> tuple[Tensor, Tensor]:
        count = length(self._call_state.own)
        picture, text = self._place(slice(0, count), count)
        return take(tensor, dim, [picture]), take(tensor, dim, [text])

    def _whole_mask(self, mask: Tensor | None) -> Tensor | None:
        """With four dimensions. Most models make it before their tokens are cut."""
        if mask is None:
            return None
        mask, tokens = mask[(None,) * (4 - mask.dim())], self._call_state.tokens
        if {*mask.shape[2:]} <= {1, tokens + self._text}:
            return mask
        if mask.shape[2:] != (1, length(self._call_state.own) + self._text) or mask.dtype is not torch.bool:
            raise ValueError(
                f"with sequence_parallel, a mask must cover all {tokens + self._text} tokens; "
                f"got shape {list(mask.shape)}"
            )
        picture = mask.new_ones((*mask.shape[:3], tokens))  # it is the text's padding
        return torch.cat(self._in_order(picture, self._split(mask, 3)[1]), 3)

    def _ulysses(self, ranks: Ranks, spans: list[slice], operands: Operands) -> Tensor:
        tokens, heads = self._call_state.tokens, operands.query.shape[1]
        own = shares(heads, ranks.size)[ranks.rank]
        pictures, texts = zip(*map(self._split, operands[:3]), strict=True)
        sent = [*pictures, *([] if operands.gate is None else [operands.gate])]
        work = Work(
            "all-to-all", f"{heads} heads of {tokens} tokens, {ranks.size} ranks", "", True, "", 0, 0, 1
        )
        layouts = [by_token(each, length(own), tokens) for each in sent]
        received = step(self._call, work, lambda *parts: ulysses.to_heads(ranks, parts, spans), sent, layouts)
        query, key, value = (
            torch.cat(self._in_order(picture, text[:, own]), 2) if self._text else picture
            for picture, text in zip(received, texts, strict=False)
        )
        output = value  # of the right shape on a rank that has no heads
        if length(own):
            mask, gate = ulysses.mask_for_heads(operands.mask, own), next(iter(received[3:]), None)
            output = self._attend(Operands(query, key, value, mask, gate, operands.scale), own)
        wanted = [self._in_order(*self._place(span, tokens)) for span in spans]
        layout = by_token(value, heads, operands.query.shape[2])
        return step(
            self._call, work, lambda o: ulysses.to_tokens(ranks, o, wanted, heads), [output], [layout]
        )[0]

    def _ring(self, ranks: Ranks, spans: list[slice], operands: Operands) -> Tensor:
        tokens, count, scale = self._call_state.tokens, length(self._call_state.own), operands.scale
        backend, options = self._backend or backends.exact(operands.query), self._options
        local = self._place(slice(0, count), count)[0]
        # Of each rank's keys in the whole sequence. The text goes with this rank's own, and is seen once.
        places = [[self._place(span, tokens)[0]] for span in spans]
        places[ranks.rank] = self._in_order(*self._place(spans[ranks.rank], tokens))

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
            if mask is not None and mask.shape[2] > 1:
                mask = take(mask, 2, places[ranks.rank])

            def visit(owner: int, *held: Tensor) -> Any:
                part = mask if mask is None or mask.shape[3] == 1 else take(mask, 3, places[owner])
                pair = (key, value) if owner == ranks.rank else held
                masks = {} if part is None else {"attn_mask": part}
                return backend(query, *pair, **masks, scale=scale, return_lse=True, **options)

            return ring.circulate(ranks, key[:, :, local], value[:, :, local], spans, visit)[0]

        work = backends.describe(backend, operands, tokens + self._text, f", {ranks.size} ranks")
        tensors = [each for each in operands[:4] if each is not None]
        return backends.run(self._call, work._replace(name=f"ring {work.name}"), attend, tensors)
