"""The LoRA of the output head and of a classifier's, whose rows need not be the batch's tokens."""

from collections.abc import Sequence, Set

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.linear.layer import WITH_BASE, WITHOUT_BASE, LinearLora
from moelora_kernels.table import A_WORD, RANK_WORD, SCALE_WORD
from moelora_plugin.adapters.shards.classifier_shard import BIAS_COLUMNS, ClassifierShard
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.arena import Pool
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


class ClassifierContext:
    """It reads the table on the GPU, since a CUDA graph may hold a head for tokens."""

    def __init__(self, name: str, shard: ClassifierShard, pool: Pool) -> None:
        self._name, self._shard, self._pool = name, shard, pool
        self._entries = pool.tables[name][:, 0, 0]
        self.slots: list[int] = []  # of the batch's adapters that have the head

    def follow(self, adapters: Set[int], by_slot: Sequence[int | None]) -> dict[int, int]:
        """Gives the number of labels of each of the batch's `adapters` that has the head."""
        labels, self.slots = {}, []
        for slot, number in enumerate(by_slot):
            if number is None or number not in adapters:
                continue
            if count := self._pool.entry(slot, self._name, 0)[RANK_WORD]:
                labels[number] = count
                self.slots.append(slot)
        return labels

    def apply(self, x: torch.Tensor, base: torch.Tensor, rows: TokenSlots) -> torch.Tensor:
        """The logits, as wide as the widest head. Past a row's own labels, they mean nothing."""
        arena, labels, pad = self._pool.arena, self._shard.labels, torch.nn.functional.pad
        base = pad(base, (0, labels - base.shape[1]))
        is_recorded = torch.compiler.is_compiling() or (
            x.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        if not (slots := range(len(self._entries)) if is_recorded else self.slots):
            return base
        owners = rows.padded_slots[: x.shape[0], None]
        uses = self._entries[:, SCALE_WORD][owners.clamp_min(0)] * (owners >= 0)
        x = pad(x.float(), (0, BIAS_COLUMNS), value=1)
        steps = torch.arange(labels * x.shape[1], device=x.device).view(labels, -1)
        own = torch.zeros_like(base, dtype=torch.float32)
        for slot in slots:  # past a narrower head lie other weights, or the arena's end
            head = arena[(steps + self._entries[slot, A_WORD]).clamp_max(len(arena) - 1)]
            own = torch.where(owners == slot, x @ head.float().T, own)
        kept = torch.where(uses == WITH_BASE, base + own, base)
        return torch.where(uses == WITHOUT_BASE, own, kept).to(base.dtype)
