"""What a layer of any host holds of the pool and of the current batch, in the worker."""

from collections.abc import Callable

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.launch.tiles import Plan
from moelora_kernels.moe.layer import LoraLayer
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.plans import PlanTable


class LayerContext:
    def __init__(self, token_slots: TokenSlots, kernels: Kernels) -> None:
        self.token_slots, self.kernels = token_slots, kernels
        self.is_served = True  # or no adapter may have this layer
        self.is_adapted = True  # by any adapter in the batch
        self.has_graphs_without_adapters = True  # or one graph serves batches with and without
        self.on_call: Callable[[int], None] | None = None  # takes the number of this rank's rows

    def make_invariant(self) -> None:
        """From now on, a token's bits do not depend on its batch."""


class ExpertContext(LayerContext):
    def __init__(
        self,
        layer: LoraLayer,
        token_slots: TokenSlots,
        plans: PlanTable | dict[int, Plan],  # by token count
        kernels: Kernels,
    ) -> None:
        super().__init__(token_slots, kernels)
        self.layer, self.plans = layer, plans
        self.runs_without_adapters = False
        self._without_gains = self.with_gains = layer, plans

    def use_gains(self, has_gains: bool) -> None:
        """Whether an adapter in the batch may have DoRA here."""
        self.layer, self.plans = self.with_gains if has_gains else self._without_gains

    def make_invariant(self) -> None:
        self.runs_without_adapters = True  # the host's kernels round otherwise
