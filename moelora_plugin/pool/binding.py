"""Give each layer of a model its window on the pool. Every host's layers bind through this."""

import weakref
from collections.abc import Iterable, Set
from functools import partial
from typing import Any, Protocol

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.linear.layer import LinearLora
from moelora_kernels.moe.layer import BaseWeights, LayerShape, LoraLayer
from moelora_kernels.moe.paths import compile_plan
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slicing
from moelora_plugin.adapters.shards.packing import PackedAdapter
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.contexts import ExpertContext, LayerContext
from moelora_plugin.pool.linear_context import LinearContext, ShardContext
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.plans import PlanTable


class PooledLayer(Protocol):
    def bind(self, context: Any) -> None:
        """From now on, the host's layer adds the batch's adapters through `context`."""


class PooledExperts(PooledLayer, Protocol):
    shape: LayerShape

    @property
    def base_weights(self) -> BaseWeights | None:
        """None if only the host's GEMMs can read them."""


class Bindings:
    """One in each worker. A host passes its own subclass of a context as `kind`."""

    def __init__(
        self, pool: Pool, token_slots: TokenSlots, kernels: Kernels, is_invariant: bool = False
    ) -> None:
        self._pool, self._tokens, self.kernels = pool, token_slots, kernels
        self._is_invariant = is_invariant
        self.contexts: dict[str, LayerContext] = {}
        self.plans: dict[LayerShape, PlanTable] = {}
        self._linears: dict[str, tuple[ShardContext, LinearShard]] = {}
        self._derived: weakref.WeakSet[PackedAdapter] = weakref.WeakSet()

    def bind_linear(
        self,
        name: str,
        layer: PooledLayer,
        slicing: Slicing,
        max_rank: int,
        kind: type[ShardContext] = LinearContext,
    ) -> None:
        shard, pool = slicing.shard, self._pool
        lora = LinearLora(shard.shape, pool.arena, pool.tables[name], shard.highest_rank(max_rank))
        context = kind(lora, slicing, self._tokens, self.kernels)
        self._linears[name] = context, shard
        self._bind(name, layer, context)

    def bind_experts(
        self,
        name: str,
        layer: PooledExperts,
        limits: RankLimits,
        kind: type[ExpertContext] = ExpertContext,
        only_fused: bool = False,
    ) -> None:
        shape, arena, slots = layer.shape, self._pool.arena, self._tokens.slots
        table = self._pool.tables[name]
        lora = LoraLayer(shape, arena, table, limits.fused_gate_up_rank, limits.rank)
        if (plans := self.plans.get(shape)) is None:
            sizes = shape, limits.rank, len(slots), arena.device
            plans = self.plans[shape] = PlanTable(*sizes, only_fused, self._is_invariant)
            # The host's warm-up meets only some batch sizes, and so only some plans.
            if arena.is_cuda:
                plans.compile(
                    partial(compile_plan, layer=lora, base=layer.base_weights, slots=slots)
                )
        self._bind(name, layer, kind(lora, self._tokens, plans, self.kernels))

    def _bind(self, name: str, layer: PooledLayer, context: LayerContext) -> None:
        self.contexts[name] = context
        if self._is_invariant:
            context.make_invariant()
        layer.bind(context)

    def mark_adapted(self, names: Set[str]) -> None:
        """`names` are the linear layers, or parts of them, that the batch's adapters have."""
        for name, (context, shard) in self._linears.items():
            context.is_adapted = name in names or not names.isdisjoint(shard.parts)

    def derive(self, slots: Iterable[int]) -> None:
        """Before a step with these slots, on every rank. It syncs only if it has work."""
        for slot in sorted(slots):
            adapter = self._pool.adapter_in(slot)
            if adapter is None or not adapter.vectors or adapter in self._derived:
                continue
            for name, by_slice in adapter.vectors.items():
                context, shard = self._linears[name]
                for part, derived in context.derive(slot, by_slice).items():
                    entry = self._pool.entry(slot, name, len(shard.shape.outputs) + part)
                    for offset, values in zip(entry, derived, strict=False):
                        self._pool.write(slot, offset, values)
            self._derived.add(adapter)

    def forget_derived(self) -> None:
        """When the base weights change."""
        self._derived.clear()
