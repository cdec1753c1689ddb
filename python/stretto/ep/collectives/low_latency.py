"""Low-latency mode. A call meets the other ranks and starts its rows; its `finish` waits for theirs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.ep.collectives import formats, kernels, routing
from stretto.ep.collectives.link import Link
from stretto.ep.collectives.transfers import Rows, as_bytes
from stretto.ep.engine import LowLatencyDispatched
from stretto.ep.group import experts_of


@dataclass
class Route:
    """A combine returns a row for each pair of a token and an expert, by rank, token and expert."""

    number: int
    experts: int
    shape: tuple[int, int, int]  # [L, R * M, H]
    pairs: Tensor  # the keys of this rank's tokens, in that order
    pair_counts: Tensor  # for each rank
    places: Rows | None = None  # among the L * R * M rows, for each rank; known once they have arrived
    buffer: Tensor | None = None


def dispatch(
    link: Link,
    x: Tensor,
    topk_idx: Tensor,
    most: int,
    experts: int,
    cast: str,
    received: Tensor | None,
    waits: Tensor | None,
) -> LowLatencyDispatched:
    owners = routing.owners(topk_idx, link.size, experts)
    sent = routing.tokens_by_rank(routing.membership(owners, link.size))
    values, scales = (x, None) if cast == "none" else kernels.to_fp8(x, cast)
    columns = (torch.arange(len(x), dtype=torch.int32, device=x.device), topk_idx, scales)
    outgoing = [
        Rows(kernels.pack(each, sent.data), sent.counts)
        for each in (as_bytes(values), routing.join_columns(columns))
    ]
    terms = {
        "call": "low_latency_dispatch",
        "form of x": routing.kind_of(x),
        "form of topk_idx": routing.kind_of(topk_idx),
        "num_max_dispatch_tokens_per_rank": most,
        "number of experts": experts,
        "cast": cast,
    }
    handshake = link.shake_hands(terms, outgoing)
    receive = link.send(handshake)

    own, room = experts_of(link.rank, link.size, experts), link.size * most
    pairs = _keys(topk_idx, owners, experts)[topk_idx >= 0].unique()
    pair_counts = torch.bincount(pairs // max(len(x) * experts, 1), minlength=link.size)
    route = Route(handshake.number, experts, (len(own), room, x.shape[1]), pairs, pair_counts)

    def finish() -> None:
        rows, joined = receive(waits)
        tokens, choices, scales = routing.split_columns(joined.data, columns)
        assert tokens is not None and choices is not None
        local = routing.local_indices(choices, own)
        chose = routing.membership(local.masked_fill_(local < 0, len(own)), len(own))
        row, expert = chose.nonzero().unbind(1)
        position, source = chose.cumsum(0)[row, expert] - 1, routing.ranks_of(rows.counts, row.device)[row]
        places = expert * room + position
        as_bytes(result.x.flatten(0, 1))[places] = kernels.pack(rows.data, row)
        if result.scales is not None and scales is not None:
            result.scales[expert, position] = scales[row]
        result.source_tokens[expert, position] = tokens[row]
        counts = torch.bincount(expert * link.size + source, minlength=len(own) * link.size)
        counts = counts.view(len(own), link.size)
        result.ranges.copy_((counts.cumsum(1) - counts) << 32 | counts)
        result.counts.copy_(counts.sum(1))
        if received is not None:
            received.add_(result.counts)
        route.places = Rows(places, counts.sum(0).tolist())

    result = LowLatencyDispatched(
        values.new_empty(route.shape),
        None if scales is None else scales.new_empty(len(own), scales.shape[1], room).mT,
        x.new_zeros(len(own), dtype=torch.int32),
        x.new_empty(len(own), room, dtype=torch.int32),
        x.new_zeros(len(own), link.size, dtype=torch.int64),
        route,
        None,
    )
    return result._replace(finish=_in_this_mode(finish))


def find_pairs(link: Link, topk_idx: Tensor, route: Route) -> tuple[Tensor, Tensor]:
    """Each choice's rank, and its place among the pairs. Raises unless it was dispatched."""
    if route.places is None:
        raise ValueError("handle must come from a finished dispatch; call its hook first")
    routing.check_indices(topk_idx, route.experts)
    owners = routing.owners(topk_idx, link.size, route.experts)
    keys = _keys(topk_idx, owners, route.experts)
    places = torch.searchsorted(route.pairs, keys)
    strays = (torch.cat([route.pairs, keys.new_full((1,), -1)])[places] != keys) & (topk_idx >= 0)
    if strays.any():
        token, slot = strays.nonzero()[0].tolist()
        raise ValueError(
            f"topk_idx must hold -1 or experts that the token was dispatched to; "
            f"got {int(topk_idx[token, slot])} for token {token}"
        )
    return owners, places


def combine(
    link: Link,
    x: Tensor,
    pairs: tuple[Tensor, Tensor],
    topk_weights: Tensor,
    route: Route,
    logfmt: bool,
    out: Tensor | None,
    waits: Tensor | None,
) -> tuple[Tensor, Callable[[], None]]:
    assert route.places is not None
    rows = Rows(kernels.pack(x.flatten(0, 1), route.places.data), route.places.counts)
    outgoing = _encoded(rows) if logfmt else [rows]
    terms = {
        "call": "low_latency_combine",
        "form of x": routing.kind_of(rows.data),
        "use_logfmt": logfmt,
        "handle": route.number,
    }
    receive = link.send(link.shake_hands(terms, outgoing))
    (owners, places), weights, hidden = pairs, topk_weights.clone(), x.shape[2]
    sums = x.new_empty(len(weights), hidden) if out is None else out

    def finish() -> None:
        parts = receive(waits)
        message = [each.data for each in parts]
        results = formats.from_logfmt(formats.LogFmt(*message), hidden) if logfmt else message[0]
        # Ranks that have left sent nothing, so the later ranks' rows lie earlier.
        counts = places.new_tensor([*parts[0].counts, 0])
        missing = torch.cat([route.pair_counts, counts[-1:]]) - counts
        answered, found = counts[owners] > 0, places - (missing.cumsum(0) - missing)[owners]
        sums.copy_(kernels.weighted_sum(results, found.where(answered, -1), weights, sums.dtype))

    return sums, _in_this_mode(finish)


def _keys(topk_idx: Tensor, owners: Tensor, experts: int) -> Tensor:
    tokens = torch.arange(len(topk_idx), device=topk_idx.device)[:, None]
    return (owners * len(topk_idx) + tokens) * experts + topk_idx


def _encoded(rows: Rows) -> Sequence[Rows]:
    message = formats.to_logfmt(rows.data)
    by_rank = message.is_coded.split(list(rows.counts))
    coded = torch.stack([each.sum() for each in by_rank]).tolist()
    plain = [each.numel() - count for each, count in zip(by_rank, coded, strict=True)]
    return Rows(message.bounds, rows.counts), Rows(message.coded, coded), Rows(message.plain, plain)


def _in_this_mode(finish: Callable[[], None]) -> Callable[[], None]:
    """Tensors made in inference mode can be written only in it, and a hook or a stream may be outside."""
    return torch.inference_mode(torch.is_inference_mode_enabled())(finish)
