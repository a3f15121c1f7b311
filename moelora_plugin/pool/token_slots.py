"""Each token's adapter slot, and each slot's tokens, in a buffer whose address never changes."""

from collections.abc import Sequence

import numpy as np
import torch

from moelora_kernels.linear.layer import TokenGroups

_MOST_SHARES = 64  # a batch that ranks share out is padded to a multiple of their number


class TokenSlots:
    def __init__(self, max_tokens: int, device: torch.device, grouped_slots: int = 0) -> None:
        """With `grouped_slots`, the number of slots, `groups` is kept up too."""
        padded = -(-max_tokens // 4) * 4 + _MOST_SHARES  # every part starts on 16 bytes
        self._sizes = (padded, padded if grouped_slots else 0, grouped_slots + 1)
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        slots, tokens, bounds = self._buffer.split(self._sizes)
        self.padded_slots, self.slots = slots.fill_(-1), slots[:max_tokens]
        self.groups = TokenGroups(tokens, bounds)
        self.adapters: set[int] = set()  # the ids in the batch
        self.tokens = 0  # in the batch
        self.checks_rows = False

    def update(self, token_adapters: Sequence[int], slot_adapters: Sequence[int | None]) -> None:
        """Take each token's adapter id (0 for base) and the id in each slot. Does not sync."""
        self.tokens, present = len(token_adapters), {int(n) for n in set(token_adapters) if n > 0}
        if not present and not self.adapters:
            return
        if lost := present.difference(slot_adapters):
            raise RuntimeError(f"Adapter {min(lost)} is in the batch, but has no GPU slot.")
        adapters = np.fromiter(token_adapters, np.int64, self.tokens)
        # The whole buffer, so that the padding tokens of a CUDA graph are base tokens.
        staging = torch.empty(len(self._buffer), dtype=torch.int32, pin_memory=self.slots.is_cuda)
        words, (padded, _, edges) = staging.numpy(), self._sizes
        slots, tokens, bounds = words[:padded], words[padded:-edges], words[-edges:]
        slots.fill(-1)
        bounds.fill(0)
        for slot, adapter in enumerate(slot_adapters):
            if adapter in present:
                (own,) = (adapters == adapter).nonzero()
                slots[own] = slot
                if len(tokens):
                    tokens[bounds[slot] : bounds[slot] + len(own)] = own
                    bounds[slot + 1 :] += len(own)
        self._buffer.copy_(staging, non_blocking=True)
        self.adapters = present

    def check(self, rows: int) -> None:
        """For a layer that is about to add adapters to so many rows."""
        if rows < self.tokens and self.checks_rows:
            raise RuntimeError(
                f"A LoRA layer got {rows} of the batch's {self.tokens} tokens, so their adapters "
                "are unknown. Report this model and its flags to moelora."
            )
