"""LoRA on towers and connectors, from the pool. All rows of an encoder's run have one adapter."""

from collections.abc import Sequence, Set

import torch

from moelora_kernels.linear.layer import TokenGroups
from moelora_patches.vllm.layers.linear.ops import LinearContext


class EncoderRows:
    """One in each worker. It needs no count of rows, which differs by layer and modality."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._slots = torch.arange(slots + 1, dtype=torch.int32, device=device)
        self._groups = TokenGroups(self._slots[:0], torch.zeros_like(self._slots))
        self._slot, self._made_for = 0, (0, 0)
        self.names: Set[str] = frozenset()  # of the layers that its adapter has

    def follow(self, slot: int = 0, names: Set[str] = frozenset()) -> None:
        self._slot, self.names = slot, names

    def groups(self, rows: int) -> TokenGroups:
        if self._made_for != (self._slot, rows):
            tokens = torch.arange(rows, dtype=torch.int32, device=self._slots.device)
            bounds = (self._slots > self._slot).int() * rows
            self._groups, self._made_for = TokenGroups(tokens, bounds), (self._slot, rows)
        return self._groups


def only_adapter(by_item: Sequence[int]) -> int:
    if len(adapters := set(by_item)) > 1:
        raise RuntimeError(
            "A step encodes images or audio for several adapters. "
            "Use vLLM's own scheduler, or a subclass that schedules encoder inputs as it does."
        )
    return max(adapters, default=0)


class TowerContext(LinearContext):
    rows: EncoderRows
    names: tuple[str, ...]  # of the layer and its parts
    has_run = False

    def _has_work(self, x: torch.Tensor) -> bool:
        self.has_run = True
        return self.is_served and not self.rows.names.isdisjoint(self.names)

    def _check_rows(self, rows: int) -> None:
        """Any number is right."""

    def _groups(self, rows: int) -> TokenGroups:
        return self.rows.groups(rows)
