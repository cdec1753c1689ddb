"""Sharding a model, running it, and balancing it. Every function here is collective."""

from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stretto.base.stats import Stats
from stretto.ep.balancing import rebalance_experts
from stretto.ep.buffer import Buffer
from stretto.ep.experts import describe
from stretto.ep.group import experts_of
from stretto.ep.moe import modules
from stretto.ep.moe.layer import Layer, replace_parameters
from stretto.ep.moe.placement import Placement
from stretto.ep.moe.ranks import Ranks
from stretto.ep.moe.shards import Shards

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, group: Any = None, *, buffer: Buffer | None = None) -> Model:
    """Keeps only this rank's share of a transformers model's experts, in place, and returns the model.

    Each rank then passes its own inputs to the model or its `generate`; see `serving`. If any rank refuses,
    all raise and no model has changed.

    Args:
        model: the same on every rank.
        group: a torch.distributed process group; by default, all ranks.
        buffer: in place of `group`, to choose the deadline or the transport.
    """
    ranks = Ranks(group, buffer)

    def prepare() -> tuple[Any, object]:
        found = modules.find_experts(model)
        shares, description = {}, []
        for name, module in found.items():
            whole = {key: value.detach() for key, value in module.named_parameters()}
            if any(each.is_meta for each in whole.values()):
                raise ValueError(f"{name} has no weights: it is on the meta device; use from_pretrained")
            count = len(whole["down_proj"])
            own = experts_of(ranks.own, ranks.count, count)
            shares[name] = {k: v[own.start : own.stop].clone() for k, v in whole.items() if len(own) < count}
            samples = [each.flatten(1)[:, -2:].tolist() for each in whole.values()]
            description.append((name, [(each.shape, each.dtype) for each in whole.values()], samples))
        return (found, shares, count), description

    with torch.inference_mode(False):
        found, shares, count = ranks.agree(prepare, "experts, with the same weights")
        for name, module in found.items():
            replace_parameters(module, shares[name])
        shard(model, found, count, ranks)
    return model


def shard(model: nn.Module, found: dict[str, nn.Module], count: int, ranks: Ranks) -> None:
    """For modules that already hold only this rank's share of `count` experts."""
    placement, stats = Placement(range(count), ranks.count), Stats(type(model).__name__)
    layers = [Layer(name, module, placement, stats) for name, module in found.items()]
    Shards(ranks, layers, stats).install(model)


def serving(model: nn.Module) -> AbstractContextManager[None]:
    """A block that all ranks enter, and in which each calls the model as often as it likes, or not at all.

    At its end, a rank runs its experts for the others until all have got there. A call of the model or its
    `generate` outside any block is a block of its own.
    """
    return Shards.of(model).serving()


def expert_load(model: nn.Module, *, reset: bool = False) -> Tensor:
    """How often all ranks' tokens chose each expert since the last reset or rebalance: [layers, experts]."""
    shards = Shards.of(model)
    shards.require_rest("expert_load")
    own = torch.stack([layer.load for layer in shards.layers])
    with shards.exchanging():
        total = own.new_tensor(shards.ranks.gather(own.flatten().tolist())).sum(0).view_as(own)
    if reset:
        _forget_load(shards)
    return total


def rebalance(
    model: nn.Module,
    num_redundant_experts: int = 0,
    *,
    load: Tensor | None = None,
    num_groups: int = 1,
    num_nodes: int = 1,
) -> Tensor:
    """Moves experts between ranks to even out their load, and returns each slot's expert: [layers, slots].

    Args:
        model: a sharded one.
        num_redundant_experts: slots in each layer, over all ranks, for copies of its busiest experts.
        load: [layers, experts]; by default, `expert_load(model)`.
        num_groups: as for `rebalance_experts`.
        num_nodes: as for `rebalance_experts`.
    """
    shards = Shards.of(model)
    shards.require_rest("rebalance")
    ranks, measured = shards.ranks, expert_load(model)

    def prepare() -> tuple[Tensor, object]:
        weight = measured if load is None else load
        if not isinstance(weight, Tensor) or weight.shape != measured.shape:
            raise ValueError(f"load must be a tensor {list(measured.shape)}; got {describe(weight)}")
        most = measured.shape[1] * (ranks.count - 1)
        if not isinstance(num_redundant_experts, int) or not 0 <= num_redundant_experts <= most:
            raise ValueError(
                f"num_redundant_experts must lie in 0..{most}, which puts every expert on every rank; "
                f"got {num_redundant_experts!r}"
            )
        slots = measured.shape[1] + num_redundant_experts
        experts = rebalance_experts(weight, slots, num_groups, num_nodes, ranks.count)[0]
        return experts, experts.tolist()

    experts = ranks.agree(prepare, "arguments to rebalance")
    with shards.exchanging(), torch.inference_mode(False):
        for layer, row in zip(shards.layers, experts.tolist(), strict=True):
            if row != layer.placement.experts:
                layer.move(Placement(row, ranks.count), ranks)
    _forget_load(shards)
    return experts


def _forget_load(shards: Shards) -> None:
    for layer in shards.layers:
        layer.load = torch.zeros_like(layer.load)
