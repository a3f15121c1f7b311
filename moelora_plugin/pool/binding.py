"""Give each layer of a model its window on the pool. Every host's layers bind through this."""

import weakref
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.linear.layer import LinearLora
from moelora_kernels.moe.layer import BaseWeights, LayerShape, LoraLayer
from moelora_kernels.moe.paths import compile_plan
from moelora_kernels.table import Target
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.expert_dora import ExpertDora
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slicing
from moelora_plugin.adapters.shards.packing import PackedAdapter
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.contexts import ExpertContext, LayerContext
from moelora_plugin.pool.expert_gains import fold_gains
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


class DoraExperts(PooledExperts, Protocol):
    def sum_over_width(self, partial: torch.Tensor) -> torch.Tensor:
        """Over the ranks that share out each expert."""


class Bindings:
    """One in each worker. A host passes its own subclass of a context as `kind`."""

    def __init__(
        self, pool: Pool, token_slots: TokenSlots, kernels: Kernels, is_invariant: bool = False
    ) -> None:
        self._pool, self._tokens, self.kernels = pool, token_slots, kernels
        self._is_invariant = is_invariant
        self.contexts: dict[str, LayerContext] = {}
        self._plans: dict[tuple[LayerShape, bool], PlanTable] = {}
        self._compiled: set[PlanTable] = set()
        self._linears: dict[str, tuple[ShardContext, LinearShard]] = {}
        self._dora_layers: dict[str, tuple[ExpertContext, DoraExperts]] = {}
        self._follow_batch: dict[str, ExpertContext] = {}  # those that take gains only at need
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
        lacks_stages: bool = False,
    ) -> None:
        ranks = limits.fused_gate_up_rank, limits.rank
        lora = LoraLayer(layer.shape, self._pool.arenas[name], self._pool.tables[name], *ranks)
        plans = self._plans_for(layer.shape, lora, lacks_stages)
        self._compile(plans, lora, layer)
        self._bind(name, layer, kind(lora, self._tokens, plans, self.kernels))

    def admit_dora(self, name: str, layer: DoraExperts, in_every_batch: bool) -> None:
        """For bound experts. A CUDA graph, which serves later adapters, needs `in_every_batch`."""
        context = self.contexts[name]
        assert isinstance(context, ExpertContext)
        lora = replace(context.layer, has_gains=True)
        plans = self._plans_for(layer.shape, lora)
        context.with_gains, self._dora_layers[name] = (lora, plans), (context, layer)
        if in_every_batch:
            context.use_gains(True)
            self._compile(plans, lora, layer)
        else:
            self._follow_batch[name] = context

    def describe_plans(self) -> list[str]:
        experts = (one for one in self.contexts.values() if isinstance(one, ExpertContext))
        in_use = {one.plans for one in experts if isinstance(one.plans, PlanTable)}
        return sorted({table.describe() for table in in_use})

    def _plans_for(
        self, shape: LayerShape, lora: LoraLayer, lacks_stages: bool = False
    ) -> PlanTable:
        if (key := (shape, lora.has_gains)) not in self._plans:
            sizes = shape, lora.max_down_rank, len(self._tokens.slots), lora.arena.device
            self._plans[key] = PlanTable(*sizes, lacks_stages, self._is_invariant, lora.has_gains)
        return self._plans[key]

    def _compile(self, plans: PlanTable, lora: LoraLayer, layer: PooledExperts) -> None:
        """The host's warm-up meets only some batch sizes, and so only some plans."""
        if lora.arena.is_cuda and plans not in self._compiled:
            self._compiled.add(plans)
            slots = self._tokens.slots
            plans.compile(partial(compile_plan, layer=lora, base=layer.base_weights, slots=slots))

    def _bind(self, name: str, layer: PooledLayer, context: LayerContext) -> None:
        self.contexts[name] = context
        if self._is_invariant:
            context.make_invariant()
        layer.bind(context)

    def mark_adapted(self, names: Set[str]) -> None:
        """Takes the batch's adapters' linear layers or their parts, and experts with DoRA."""
        for name, experts in self._follow_batch.items():
            experts.use_gains(name in names)
        for name, (context, shard) in self._linears.items():
            context.is_adapted = name in names or not names.isdisjoint(shard.parts)

    def derive(self, slots: Iterable[int]) -> None:
        """Before a step with these slots, on every rank. It syncs only if it has work."""
        for slot in sorted(slots):
            adapter = self._pool.adapter_in(slot)
            if adapter is None or not adapter.needs_base_weights or adapter in self._derived:
                continue
            for name, by_slice in adapter.vectors.items():
                context, shard = self._linears[name]
                for part, derived in context.derive(slot, by_slice).items():
                    entry = self._pool.entry(slot, name, len(shard.shape.outputs) + part)
                    for offset, values in zip(entry, derived, strict=False):
                        self._pool.write(slot, offset, values)
            for name, targets in adapter.expert_dora.items():
                self._derive_experts(slot, name, targets)
            self._derived.add(adapter)

    def _derive_experts(self, slot: int, name: str, targets: Sequence[ExpertDora]) -> None:
        context, layer = self._dora_layers[name]
        base = layer.base_weights
        assert base is not None
        for dora in targets:
            places = (expert * len(Target) + dora.target for expert in dora.experts)
            entries = [self._pool.entry(slot, name, place) for place in places]
            for part in fold_gains(context.layer, base, dora, entries, layer.sum_over_width):
                self._pool.write(slot, *part)

    def forget_derived(self) -> None:
        """When the base weights change."""
        self._derived.clear()
