"""This rank's rows of what was trained for each output of a layer."""

import hashlib
from dataclasses import dataclass

import torch

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.values import converted


@dataclass(frozen=True)
class Vectors:
    """In float32. With the base weights, they give the gain and the bias that kernels apply."""

    source: str
    size: int
    magnitude: torch.Tensor | None  # DoRA's, or a norm's weight
    bias: torch.Tensor | None  # in place of the base layer's
    added_bias: torch.Tensor | None
    replaces_base: bool  # the factors are the whole weight

    @classmethod
    def of(cls, factors: LinearFactors, rows: torch.Tensor, takes_weight: bool) -> "Vectors | None":
        def own(kind: str, scale: float = 1) -> torch.Tensor | None:
            if (saved := getattr(factors.extras, kind)) is None:
                return None
            return converted(f"{factors.source}.{kind}", saved, torch.float32, scale)[rows]

        weight = factors.extras.weight
        magnitude = own("weight" if weight is not None and weight.ndim == 1 else "magnitude")
        vectors = magnitude, own("bias"), own("lora_bias", factors.scale)
        replaces_base = takes_weight and weight is not None
        if replaces_base or any(one is not None for one in vectors):
            return cls(factors.source, len(rows), *vectors, replaces_base)
        return None

    def digest(self) -> bytes:
        vectors = self.magnitude, self.bias, self.added_bias
        parts = (b"" if one is None else one.numpy().tobytes() for one in vectors)
        return b"".join(hashlib.sha256(part).digest() for part in parts)
