"""One layer's experts on one rank."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stretto.base.stats import Stats
from stretto.base.work import Work
from stretto.ep.experts import FLOATS, check_rows
from stretto.ep.moe import modules
from stretto.ep.moe.placement import Placement
from stretto.ep.moe.ranks import Ranks


class Layer:
    def __init__(self, name: str, module: nn.Module, placement: Placement, stats: Stats) -> None:
        self.name = name
        self.module = module
        self.placement = placement
        self.hidden = modules.as_experts(module).first.shape[2]
        self.load = torch.zeros(placement.count, dtype=torch.int64, device="cpu")  # of this rank's tokens
        self._stats = stats

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: getattr(self.module, name) for name in modules.parameter_names(self.module)}

    @property
    def device(self) -> torch.device:
        return self.parameters["down_proj"].device

    def admit(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        """Checks and counts this rank's choices. Returns them as a Buffer takes them."""
        check_rows(x, topk_idx, topk_weights, self.hidden, self.device)
        if x.dtype not in FLOATS:
            raise ValueError(f"x must be float32, float16 or bfloat16; got {x.dtype}")
        count, topk_idx = self.placement.count, topk_idx.long()
        low, high = map(int, topk_idx.aminmax()) if topk_idx.numel() else (0, 0)
        if low < -1 or high > count:
            raise IndexError(f"topk_idx must lie in -1..{count}, got {low if low < -1 else high}")
        if high == count:  # transformers' mark for an empty choice
            topk_idx = topk_idx.masked_fill(topk_idx == count, -1)
        self.load = self.load + torch.bincount(topk_idx.flatten() + 1, minlength=count + 1)[1:].cpu()
        return topk_idx

    def run(self, x: Tensor, slots: Tensor, topk_weights: Tensor, pairs: int) -> Tensor:
        """This rank's experts, over rows that choose `pairs` of them."""
        experts, start = modules.as_experts(self.module), time.perf_counter()
        out = experts.run(x, slots, topk_weights)
        seconds, obstacle = time.perf_counter() - start, experts.obstacle(x, topk_weights) or ""
        flops = 2 * pairs * (experts.first.shape[1:].numel() + experts.second.shape[1:].numel())
        self._stats.add_call(
            [Work("experts", "", self.name, not obstacle, obstacle, flops, flops, 0)], [seconds], start
        )
        return out

    def move(self, placement: Placement, ranks: Ranks) -> None:
        """Collective. An expert leaves a rank once, and only for ranks that lack it."""
        held = [self.placement.held_by(rank) for rank in range(ranks.count)]
        holders: dict[int, list[int]] = {}
        for rank, experts in enumerate(held):
            for expert in experts:
                holders.setdefault(expert, []).append(rank)
        # For each rank, (source, expert) in the order of arrival.
        fetches = [
            sorted(
                (holders[e][rank % len(holders[e])], e)
                for e in set(placement.held_by(rank)) - set(held[rank])
            )
            for rank in range(ranks.count)
        ]
        sent = sorted({expert for each in fetches for source, expert in each if source == ranks.own})
        is_for_rank = torch.tensor(
            [[(ranks.own, expert) in each for each in fetches] for expert in sent],
            dtype=torch.bool,
            device="cpu",
        ).view(len(sent), ranks.count)

        moved = {}
        for name, parameter in self.parameters.items():
            old = parameter.detach()
            outgoing = old[[held[ranks.own].index(expert) for expert in sent]].flatten(0, -2)
            incoming = ranks.send(outgoing, is_for_rank.repeat_interleave(old.shape[1:-1].numel(), dim=0))
            at_hand = dict(zip(held[ranks.own], old, strict=True))
            arrived = incoming.view(len(fetches[ranks.own]), *old.shape[1:])
            at_hand.update(zip((expert for _, expert in fetches[ranks.own]), arrived, strict=True))
            wanted = [at_hand[expert] for expert in placement.held_by(ranks.own)]
            moved[name] = torch.stack(wanted) if wanted else old.new_empty(0, *old.shape[1:])
        replace_parameters(self.module, moved)
        self.placement = placement


def replace_parameters(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        setattr(module, name, nn.Parameter(tensor, getattr(module, name).requires_grad))
