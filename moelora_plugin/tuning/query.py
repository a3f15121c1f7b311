"""All that a kernel plan may depend on: the layer, the token count, the rank limit and the card."""

import math
from dataclasses import dataclass, replace

import torch
import triton

from moelora_kernels.moe.layer import LayerShape

INTERPRETER = "interpreter"  # the name of the card where there is none
_GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")  # of Triton; Gluon's interface is not stable


@dataclass(frozen=True)
class Card:
    shared_bytes: int  # for one program
    has_tma: bool
    name: str = ""
    has_persistent_gemm: bool = False
    is_hopper: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            # So that the interpreter runs what a GPU would.
            return replace(H100, name=INTERPRETER, has_persistent_gemm=False)
        card = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
        has_tma = card.major >= 9 and torch.version.hip is None
        is_known = triton.__version__.startswith(_GLUON_RELEASES)
        is_hopper = has_tma and card.major == 9
        return cls(shared_bytes, has_tma, card.name, is_hopper and is_known, is_hopper)


H100 = Card(shared_bytes=227 * 1024, has_tma=True, has_persistent_gemm=True, is_hopper=True)


@dataclass(frozen=True)
class PlanQuery:
    shape: LayerShape
    tokens: int  # a power of two: the plan serves batches above half of it, up to it
    max_rank: int
    card: Card

    @property
    def pairs(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def may_sort(self) -> bool:
        """Whether the kernels on sorted rows, which use tensor cores, take the dtype."""
        return self.shape.dtype in (torch.bfloat16, torch.float16)

    @property
    def may_fuse(self) -> bool:
        return self.may_sort and self.shape.weights != "packed"

    @property
    def may_persist(self) -> bool:
        shape = self.shape
        depth = {"plain": 64, "fp8_block": 128}.get(shape.weights)
        fits = depth is not None and math.gcd(shape.hidden, shape.width) % depth == 0
        # It copies B straight to the tensor cores' memory, so it cannot convert it.
        fits = fits and not shape.int8_factors
        return self.card.has_persistent_gemm and shape.activation.gated and fits

    @property
    def may_use_tma(self) -> bool:
        """TMA needs rows of whole 16 bytes."""
        elements = 16 if self.shape.is_fp8 else 8
        return self.card.has_tma and math.gcd(self.shape.hidden, self.shape.width) % elements == 0
