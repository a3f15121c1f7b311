"""The one form that every adapter layout ends in."""

from dataclasses import dataclass

import torch

from moelora_kernels.layer import Activation
from moelora_kernels.table import Target


@dataclass(frozen=True)
class ExpertGeometry:
    """One MoE layer of the base model, whole, as a trainer saw it."""

    experts: int
    hidden: int
    width: int
    activation: Activation = Activation()
    # PEFT saves A and B swapped for experts stored [in, out] with no flag that says so (Llama 4).
    peft_swaps_factors: bool = False

    def sizes(self, target: Target) -> tuple[int, int]:
        """(in, out)"""
        return (self.width, self.hidden) if target is Target.DOWN else (self.hidden, self.width)


@dataclass(frozen=True)
class Factors:
    """The weight of `target` in expert `experts[i]` changes by scale * b[i] @ a[i].

    A factor of leading size 1 serves all of `experts`. A gate and an up that were trained as one
    projection hold the very same `a`, and it is stored once.
    """

    target: Target
    experts: range | tuple[int, ...]
    a: torch.Tensor  # [len(experts) or 1, rank, in]
    b: torch.Tensor  # [len(experts) or 1, out, rank]
    scale: float
    source: str  # the module's name in the file, for messages

    @property
    def rank(self) -> int:
        return self.a.shape[1]


# The factors of each MoE layer, by the layer's name. Anything absent is unchanged.
CanonicalAdapter = dict[str, list[Factors]]
