"""Ring attention: queries stay, and each rank's keys and values visit all the others."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stretto.attention.common.merging import combine
from stretto.attention.parallel.ranks import Ranks, length

# From the rank that owns some keys, those keys and their values: the output and its log-sum-exp, or None if
# no query sees them. It has a result for this rank's own.
Visit = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor] | None]


def circulate(
    ranks: Ranks, key: Tensor, value: Tensor, tokens: Sequence[slice], visit: Visit
) -> tuple[Tensor, Tensor]:
    """The merged output and its log-sum-exp. The next keys arrive while `visit` computes."""
    held = [key.contiguous(), value.contiguous()]
    wide = torch.promote_types(value.dtype, torch.float32)  # so that the sum is rounded once
    total: tuple[Tensor, Tensor] | None = None
    for hop in range(ranks.size):
        owner = (ranks.rank - hop) % ranks.size
        coming, transfers = [], []
        if hop + 1 < ranks.size:
            count = length(tokens[owner - 1])
            coming = [each.new_empty((*each.shape[:2], count, each.shape[3])) for each in held]
            transfers = ranks.start_passing(held, coming)
        try:
            part = visit(owner, *held)
        finally:
            for transfer in transfers:
                transfer.wait()
        if part is not None:
            output, lse = part[0].to(wide), part[1]
            total = (output, lse) if total is None else combine([total[0], output], [total[1], lse])
        held = coming
    assert total is not None
    return total[0].to(value.dtype), total[1]
