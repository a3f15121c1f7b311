"""Each token's adapter slot, in a buffer whose address never changes."""

from collections.abc import Sequence

import numpy as np
import torch


class TokenSlots:
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.slots = torch.full((max_tokens,), -1, dtype=torch.int32, device=device)
        self.any_adapter = False

    def update(self, token_adapters: Sequence[int], slot_adapters: Sequence[int | None]) -> None:
        """Take each token's adapter id (0 for base) and the id in each slot. Does not sync."""
        adapters = np.fromiter(token_adapters, np.int64, len(token_adapters))
        if not adapters.any() and not self.any_adapter:
            return
        # The whole buffer, so that the padding tokens of a CUDA graph are base tokens.
        staging = torch.empty(len(self.slots), dtype=torch.int32, pin_memory=self.slots.is_cuda)
        slots = staging.numpy()
        slots.fill(-1)
        for slot, adapter in enumerate(slot_adapters):
            if adapter is not None:
                slots[: len(adapters)][adapters == adapter] = slot
        if (lost := adapters[(adapters > 0) & (slots[: len(adapters)] < 0)]).size:
            raise RuntimeError(f"Adapter {lost[0]} is in the batch, but has no GPU slot.")
        self.slots.copy_(staging, non_blocking=True)
        self.any_adapter = bool(adapters.any())
