"""The LoRA of the output head, whose rows are not the batch's tokens."""

from collections.abc import Sequence

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.linear.layer import LinearLora
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.linear_context import LinearContext, kernel_rows
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.linear_rule import BATCH_SIZES, fixed_plan


class LogitsContext(LinearContext):
    def replace_rows(
        self, x: torch.Tensor, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> None:
        """In this rank's own logits, before they are gathered and before the factors are added."""
        own = logits[:, : len(self._slicing.shard.tokens or ())]
        if own.numel() and (self._has_work(x) or self.needs_compiling):
            groups = self.token_slots.groups if self._has_work(x) else self._nobody(len(own))
            self.kernels.replace_logits(self._layer, groups, kernel_rows(x), bias, own)


class HeadContext(LogitsContext):
    """Does nothing, and copies nothing to the GPU, unless an adapter in the batch has the head."""

    def __init__(
        self, layer: LinearLora, slicing: Slicing, token_slots: TokenSlots, kernels: Kernels
    ) -> None:
        rows = TokenSlots(len(token_slots.slots), layer.arena.device, layer.slots)
        super().__init__(layer, slicing, rows, kernels)
        self._use_plans([fixed_plan(layer)] * len(BATCH_SIZES))
        self.is_adapted = False
        self.follow((), (), ())

    def make_invariant(self) -> None:
        """It already is."""

    def follow(
        self, by_token: Sequence[int], by_sample: Sequence[int], by_slot: Sequence[int | None]
    ) -> None:
        """Takes the adapter of each token, of each sampled row and of each slot."""
        self._by_token, self._by_sample, self._by_slot = by_token, by_sample, by_slot
        self._on_device: Sequence[int] | None = None

    def add(self, x: torch.Tensor, logits: torch.Tensor | None, first_token: int | None) -> None:
        """The rows are the batch's tokens from `first_token` on, or else the sampled ones."""
        if self.on_call:
            self.on_call(len(x))
        if logits is None or not (self.is_served and len(x)):  # only one rank may have them
            return
        if self.is_adapted:
            self._assign(len(x), first_token)
        if self.is_adapted or self.needs_compiling:
            self.finish(None, x, logits)

    def replace(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        bias: torch.Tensor | None,
        first_token: int | None,
    ) -> None:
        if self.is_served and self.is_adapted and len(x):
            self._assign(len(x), first_token)
        if self.is_served and len(x) and (self.is_adapted or self.needs_compiling):
            self.replace_rows(x, logits, bias)

    def _assign(self, rows: int, first_token: int | None) -> None:
        adapters = self._by_sample
        if first_token is not None:
            adapters = self._by_token[first_token : first_token + rows]
        if len(adapters) != rows or (first_token or 0) < 0:
            raise RuntimeError(
                f"The head got {rows} rows whose adapters are unknown. "
                "Report this model and its flags to moelora."
            )
        if adapters is not self._on_device:
            self.token_slots.update(adapters, self._by_slot)
            self._on_device = adapters
