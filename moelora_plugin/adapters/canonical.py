"""The one form that every adapter layout ends in."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moelora_kernels.moe.layer import Activation
from moelora_kernels.table import Target

# Matrices of one shape. A list spares copying those that lie apart in a file.
Matrices = torch.Tensor | list[torch.Tensor]
# By the field of `Extras`, what messages call it.
EXTRAS = {
    "magnitude": "DoRA",
    "lora_bias": "a bias on lora_B",
    "bias": "a trained bias",
    "weight": "a whole weight",
}


def stacked(matrices: Matrices) -> torch.Tensor:
    return torch.stack(matrices) if isinstance(matrices, list) else matrices


@dataclass(frozen=True)
class ExpertGeometry:
    """One MoE layer of the base model, whole, as a trainer saw it."""

    experts: int
    hidden: int
    width: int
    activation: Activation = Activation()
    family: str = ""  # the model_type in config.json; trainers treat some families apart
    # Whether its stacks may be [E, in, out]. PEFT's version then leaves a file's orientation open.
    may_be_saved_inputs_first: bool = False

    def sizes(self, target: Target) -> tuple[int, int]:
        """(in, out)"""
        return (self.width, self.hidden) if target is Target.DOWN else (self.hidden, self.width)


@dataclass(frozen=True)
class Factors:
    """The weight of `target` in expert `experts[i]` changes by scale * b[i] @ a[i].

    A factor of length 1 serves all of `experts`.
    """

    target: Target
    experts: Sequence[int]
    a: Matrices  # [len(experts) or 1, rank, in]
    b: Matrices  # [len(experts) or 1, out, rank]
    scale: float
    source: str | list[str]  # the module's name in the file, or one for each expert
    magnitudes: list[torch.Tensor] | None = None  # DoRA's, for each expert, which has its own B

    @property
    def rank(self) -> int:
        return self.a[0].shape[0]

    def name(self, index: int = 0) -> str:
        return self.source if isinstance(self.source, str) else self.source[index]

    def pair(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A and B of `experts[index]`."""
        return self.a[index % len(self.a)], self.b[index % len(self.b)]


# The factors of each MoE layer, by the layer's name. Anything absent is unchanged.
CanonicalAdapter = dict[str, list[Factors]]


@dataclass(frozen=True)
class Extras:
    """What was trained of a layer, beside its factors."""

    magnitude: torch.Tensor | None = None  # DoRA: the length of each row of the adapted weight
    lora_bias: torch.Tensor | None = None  # added to B's output, and so scaled with it
    bias: torch.Tensor | None = None  # in place of the base layer's
    weight: torch.Tensor | None = None  # likewise; the factors come on top of it
    tokens: torch.Tensor | None = None  # sorted; if `weight` has only these rows of a vocabulary

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in EXTRAS if getattr(self, kind) is not None]


@dataclass(frozen=True)
class LinearFactors:
    """The weight of a linear layer or an embedding changes by scale * b @ a.

    A layer that was trained only in other ways, as a norm is, has factors of rank 0.
    """

    a: torch.Tensor  # [rank, in]; an embedding's `in` is the vocabulary
    b: torch.Tensor  # [out, rank]
    scale: float
    source: str
    is_embedding: bool = False
    # The same change as factors of their own for runs of its rows, where the host can take those.
    pieces: tuple["LinearFactors", ...] = ()
    extras: Extras = Extras()

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def served_rank(self) -> int:
        return max((piece.rank for piece in self.pieces), default=self.rank)


@dataclass(frozen=True)
class Classifier:
    """A classifier's head, with any factors multiplied out."""

    rows: torch.Tensor  # for each label, its weights and then its bias
    is_whole: bool  # or it is added to the base's
