"""The model's layers on one pool, and the batch that they serve. In the scheduler's process."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from typing import Any, cast

from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.runtime_context import LoRABatchLayout, get_forward

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin import settings
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.token_slots import TokenSlots

_NO_ADAPTERS_NUMBER = -1


class _ByLayout:
    """Under data-parallel attention, the host says before each block whose tokens it gets."""

    def __init__(self, own: TokenSlots, gathered: TokenSlots) -> None:
        self._own, self._gathered = own, gathered

    def __getattr__(self, name: str) -> Any:
        is_gathered = get_forward().lora_batch_layout is LoRABatchLayout.TP_GLOBAL
        return getattr(self._gathered if is_gathered else self._own, name)


class PooledLayers:
    def __init__(
        self,
        model: RunningModel,
        pool: Pool,
        limits: RankLimits,
        slots: int,
        max_tokens: int,
        is_invariant: bool = False,
        gathers_tokens: bool = False,
    ) -> None:
        device = pool.arena.device
        is_interpreted = settings.cpu_mode() is settings.CpuMode.INTERPRET
        self.kernels = TORCH if device.type == "cpu" and not is_interpreted else TRITON
        self.tokens = self.own_tokens = TokenSlots(max_tokens, device, slots)
        self._gathered = TokenSlots(max_tokens, device, slots) if gathers_tokens else None
        if self._gathered:
            self.tokens = cast(TokenSlots, _ByLayout(self.own_tokens, self._gathered))
        self.bindings = bindings = Bindings(pool, self.tokens, self.kernels, is_invariant)
        for name, layer in model.others.items():
            bindings.bind_linear(
                name, layer, Slicing(layer.shard), limits.rank, layer.context_class
            )
        for name, experts in model.experts.items():
            is_packed = experts.shape.weights == "packed"
            bindings.bind_experts(name, experts, limits, lacks_stages=not is_packed)
            if model.dora_faults.get(name, "not asked") is None:
                bindings.admit_dora(name, experts, not cuda_graph_fully_disabled())
        for context in bindings.contexts.values():
            context.has_graphs_without_adapters = False
        self.adapted: Set[str] = frozenset()
        bindings.mark_adapted(self.adapted)

    @contextlib.contextmanager
    def launching_everything(self) -> Iterator[None]:
        """In a batch with no adapter, each layer launches what any later adapter would need."""
        assert not self.own_tokens.adapters
        self.own_tokens.adapters = {_NO_ADAPTERS_NUMBER}
        self.bindings.mark_adapted(self.bindings.contexts.keys())
        try:
            yield
        finally:
            self.own_tokens.adapters = set()
            self.bindings.mark_adapted(self.adapted)

    def assign(
        self,
        own: Sequence[int],
        by_slot: Sequence[int | None],
        adapted: Set[str],
        gathered: Sequence[int] = (),
    ) -> None:
        """Takes the adapter of each of this rank's tokens, and then of all ranks' tokens.

        `adapted` names the linear layers that those adapters have, and their experts with DoRA.
        """
        count, most = max(len(own), len(gathered)), len(self.own_tokens.slots)
        if count > most:
            raise RuntimeError(
                f"A batch has {count} tokens, where moelora expected at most {most}. "
                "Raise --max-prefill-tokens."
            )
        self.own_tokens.update(own, by_slot)
        if self._gathered:
            self._gathered.update(gathered, by_slot)
        if adapted != self.adapted:
            self.adapted = adapted
            self.bindings.mark_adapted(adapted)
