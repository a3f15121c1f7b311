"""Random weights and adapters to tune on, and what the layer should make of a batch."""

from dataclasses import dataclass

import torch

from moelora_kernels.moe.activation import activate_torch
from moelora_kernels.moe.layer import LayerShape, LoraLayer, Routing
from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.commands.bench.presets import SLOTS
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.pool.arena import Pool
from moelora_plugin.tuning.query import PlanQuery

_TOLERANCE = 2e-2  # for the worst token; the whole batch's error in bfloat16 is about 4e-3
_FP8_TOLERANCE = 0.1  # both GEMMs round their inputs, which costs about 5%
_ENOUGH_WEIGHTS = 2**29  # read in one timing, so that none is found in the L2 cache


@dataclass(frozen=True)
class Adapters:
    factors: list[list[Factors]]  # by slot
    layer: LoraLayer

    @property
    def ids(self) -> list[int]:
        return list(range(1, len(self.factors) + 1))


def _random_adapter(shape: LayerShape, rank: int, device: torch.device) -> list[Factors]:
    factors = workload.random_adapter(shape, rank, device)
    return [one for one in factors if shape.activation.gated or one.target is not Target.GATE]


def _pooled(
    query: PlanQuery, factors: list[list[Factors]], device: torch.device, copies: int = 1
) -> Adapters:
    shape, shards = query.shape, {"moe": ExpertShard.whole(query.shape)}
    packed = [pack({"moe": adapter}, shards, shape.dtype) for adapter in factors] * copies
    pool = Pool(shards, SLOTS, sum(len(one.data) for one in packed), shape.dtype, device)
    for slot, adapter in enumerate(packed):
        pool.place(slot, adapter)
    limits, _ = expert_rank_limits(query.max_rank, None)
    layer = LoraLayer(shape, pool.arena, pool.tables["moe"], limits.fused_gate_up_rank, limits.rank)
    return Adapters(factors * copies, layer)


class TrialLayer:
    def __init__(self, query: PlanQuery, device: torch.device) -> None:
        torch.manual_seed(0)
        self._shape = shape = query.shape
        self.base = workload.random_base(shape, device, bias=shape.activation.interleaved)
        full, odd, doubled = (
            _random_adapter(shape, rank, device)
            for rank in (query.max_rank, query.max_rank // 3 + 1, 2 * query.max_rank)
        )
        # Timing takes every slot at the rank limit. Checking takes the ranks that bend a tile.
        self.timed = _pooled(query, [full], device, copies=SLOTS)
        self.checked = _pooled(query, [[*doubled[:-1], odd[-1]], full, odd], device)

    def timed_batches(self, tokens: int, slots: torch.Tensor) -> list[tuple[torch.Tensor, Routing]]:
        torch.manual_seed(tokens)
        shape = self._shape
        met = min(shape.experts, tokens * shape.top_k) * 3 * shape.hidden * shape.width
        return workload.random_batches(shape, tokens, slots, "uniform")[
            : -(-_ENOUGH_WEIGHTS // met)
        ]

    def _project(
        self, x: torch.Tensor, slots: torch.Tensor, expert: int, down: bool
    ) -> torch.Tensor:
        base = self.base
        weight, bias = (base.down, base.down_bias) if down else (base.gate_up, base.gate_up_bias)
        out = x @ weight[expert].float().T + (0 if bias is None else bias[expert].float())
        parts = (out, out, out) if down else self._shape.activation.split(out, 1)  # by target
        for slot, adapter in enumerate(self.checked.factors):
            for factors in adapter:
                if (factors.target is Target.DOWN) == down:
                    a, b = (side.float() for side in factors.pair(expert))
                    parts[factors.target].add_((x * (slots == slot)[:, None]) @ a.T @ b.T)
        return out

    def is_close(self, out: torch.Tensor, x: torch.Tensor, routing: Routing) -> bool:
        """To a float32 computation under the `checked` adapters, in every token."""
        expected = torch.zeros_like(x, dtype=torch.float32)
        for expert in routing.experts.unique().tolist():
            tokens, places = (routing.experts == expert).nonzero(as_tuple=True)
            slots, activation = routing.slots[tokens], self._shape.activation
            gate_up = self._project(x[tokens].float(), slots, expert, down=False)
            hidden = activate_torch(*activation.split(gate_up, 1), activation)
            rows = self._project(hidden, slots, expert, down=True)
            expected.index_add_(0, tokens, rows * routing.weights[tokens, places, None])
        errors = (out.float() - expected).norm(dim=1) / expected.norm(dim=1)
        return bool(errors.max() < (_FP8_TOLERANCE if self._shape.is_fp8 else _TOLERANCE))
