"""The LoRA of the output head, whose rows are not the batch's tokens."""

from collections.abc import Callable, Sequence

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.linear.layer import LinearLora, replaced_rows
from moelora_kernels.table import RANK_WORD
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.linear_context import LinearContext
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.linear_rule import BATCH_SIZES, linear_plan

_NEVER = -1e4  # a logit that no sampler picks, and that stays finite when it is scaled


class HeadContext(LinearContext):
    """Does nothing, and copies nothing to the GPU, unless an adapter in the batch has the head."""

    find_rows: Callable[[int], Sequence[int]]  # a slot's entry for replaced rows

    def __init__(
        self, layer: LinearLora, slicing: Slicing, token_slots: TokenSlots, kernels: Kernels
    ) -> None:
        rows = TokenSlots(len(token_slots.slots), layer.arena.device, layer.slots)
        super().__init__(layer, slicing, rows, kernels)
        # One plan, so that a row's bits do not depend on its batch.
        self._plans = [linear_plan(layer, BATCH_SIZES[1])] * len(BATCH_SIZES)
        self.is_adapted = False
        self.follow((), (), ())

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

    def replace_rows(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        bias: torch.Tensor | None,
        first_token: int | None,
    ) -> None:
        """In this rank's own logits, before they are gathered."""
        if not (self.is_adapted and self.is_served and len(x)):
            return
        adapters, first = self._assign(len(x), first_token), 0
        own_tokens = len(self._slicing.shard.tokens or ())
        for slot, adapter in enumerate(self._by_slot):
            count = adapters.count(adapter)
            rows, first = self.token_slots.groups.tokens[first : first + count], first + count
            if not (count and (entry := self.find_rows(slot))[RANK_WORD]):
                continue
            numbers, weight = replaced_rows(self._layer.arena, entry, x.shape[1])
            columns = slice(len(weight)) if numbers is None else numbers
            own_bias = None if bias is None else bias[columns]
            new = torch.nn.functional.linear(x[rows], weight.to(x.dtype), own_bias).to(logits.dtype)
            if numbers is None:  # the trainer's model did not have the tokens that it cut off
                cut = own_tokens - len(weight)
                logits[rows, :own_tokens] = torch.nn.functional.pad(new, (0, cut), value=_NEVER)
            else:
                logits[rows[:, None], numbers] = new

    def _assign(self, rows: int, first_token: int | None) -> Sequence[int]:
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
        return adapters
