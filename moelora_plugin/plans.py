"""Which kernel path and tiles serve a layer at each batch size.

A CUDA graph is captured before any adapter is known, so a plan depends only on what is fixed
by then: the layer, the token count and the configured rank limit.
"""

import itertools
from dataclasses import dataclass

import torch

from moelora_kernels.layer import LayerShape
from moelora_kernels.tiles import Plan, StagedPlan
from moelora_plugin.registry import plugin_manager


@dataclass(frozen=True)
class Card:
    shared_bytes: int  # for one program
    has_tma: bool

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return H100  # so that the interpreter runs what a GPU would
        card = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
        return cls(shared_bytes, has_tma=card.major >= 9 and torch.version.hip is None)


H100 = Card(shared_bytes=227 * 1024, has_tma=True)


@dataclass(frozen=True)
class PlanQuery:
    shape: LayerShape
    tokens: int  # a power of two: the plan serves batches above half of it, up to it
    max_rank: int
    card: Card


class PlanTable:
    def __init__(
        self, shape: LayerShape, max_rank: int, max_tokens: int, device: torch.device
    ) -> None:
        ask, card = plugin_manager().hook.moelora_kernel_plan, Card.of(device)
        self._plans: list[Plan] = [
            ask(query=PlanQuery(shape, 1 << bucket, max_rank, card))
            for bucket in range((max_tokens - 1).bit_length() + 1)
        ]

    def __getitem__(self, tokens: int) -> Plan:
        return self._plans[min((tokens - 1).bit_length(), len(self._plans) - 1)]

    def distinct(self) -> list[Plan]:
        return list(dict.fromkeys(self._plans))

    def describe(self) -> str:
        """Such as "staged to 32 tokens, fused to 8192 tokens"."""
        runs = itertools.groupby(enumerate(self._plans), lambda p: isinstance(p[1], StagedPlan))
        return ", ".join(
            f"{'staged' if staged else 'fused'} to {1 << list(run)[-1][0]} tokens"
            for staged, run in runs
        )
