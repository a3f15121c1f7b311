"""Hold an adapter's ranks to the engine's limits."""

from dataclasses import dataclass

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.errors import AdapterError


@dataclass(frozen=True)
class RankLimits:
    rank: int
    fused_gate_up_rank: int  # for a gate and an up that share one A


def expert_rank_limits(max_rank: int, max_expert_rank: int | None) -> tuple[RankLimits, str]:
    """With the name of the host's option that sets them."""
    if max_expert_rank is None:  # PEFT's all-linear doubles the rank of a fused gate_up
        return RankLimits(max_rank, 2 * max_rank), "max_lora_rank"
    return RankLimits(max_expert_rank, max_expert_rank), "max_expert_lora_rank"


def _too_high(name: str, rank: int, limit: int, flag: str, value: int) -> AdapterError:
    return AdapterError(
        f"{name!r} has rank {rank}, above the {limit} that {flag}={value} allows. "
        f"Restart with a higher --{flag.replace('_', '-')}."
    )


def _is_fused(factors: Factors, layer: list[Factors]) -> bool:
    """Whether gate and up have the same A in each of these experts, as one tensor or as copies."""
    if factors.target is Target.DOWN:
        return False
    others = [other for other in layer if other.target not in (factors.target, Target.DOWN)]
    if any(other.a is factors.a and other.experts == factors.experts for other in others):
        return True
    partners = {e: other.pair(i)[0] for other in others for i, e in enumerate(other.experts)}
    return all(
        expert in partners and torch.equal(factors.pair(index)[0], partners[expert])
        for index, expert in enumerate(factors.experts)
    )


def check_expert_ranks(layer: list[Factors], limits: RankLimits, flag: str) -> None:
    """`flag` is the host's option that sets `limits`."""
    for factors in layer:
        if factors.rank > limits.rank:
            limit = limits.fused_gate_up_rank if _is_fused(factors, layer) else limits.rank
            if factors.rank > limit:
                raise _too_high(factors.name(), factors.rank, limit, flag, limits.rank)


def check_ranks(adapter: Adapter, max_rank: int, max_expert_rank: int | None) -> None:
    for factors in adapter.linears.values():
        if (rank := factors.served_rank) > max_rank:
            raise _too_high(factors.source, rank, max_rank, "max_lora_rank", max_rank)
    for layer in adapter.experts.values():
        check_expert_ranks(layer, *expert_rank_limits(max_rank, max_expert_rank))


def least_rank_limit(adapter: Adapter) -> int:
    """The lowest `max_lora_rank` that admits it."""
    ranks = [factors.served_rank for factors in adapter.linears.values()]
    for layer in adapter.experts.values():
        ranks += [-(-one.rank // 2) if _is_fused(one, layer) else one.rank for one in layer]
    return max(ranks, default=1)
