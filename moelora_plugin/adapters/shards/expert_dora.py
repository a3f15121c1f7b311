"""This rank's share of DoRA on experts, as it was saved. The pool derives the gains from it."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from moelora_kernels.table import B_WORD, Target
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.shards.matrix_store import Buffer, aligned
from moelora_plugin.adapters.values import converted


@dataclass(frozen=True)
class ExpertDora:
    """Of one target. The last axis of each tensor is this rank's outputs, padded with zeros."""

    target: Target
    experts: list[int]  # this rank's numbers
    scale: float
    b: torch.Tensor  # [experts, rank, outputs]
    magnitudes: torch.Tensor  # float32 [experts, outputs]

    @classmethod
    def of(
        cls, factors: Factors, local: dict[int, int], rows: slice, outputs: int, dtype: torch.dtype
    ) -> "ExpertDora":
        """`local` gives this rank's number for each of its places in `factors`."""
        assert factors.magnitudes is not None
        b = torch.zeros((len(local), factors.rank, outputs), dtype=dtype)
        magnitudes = torch.zeros((len(local), outputs), dtype=torch.float32)
        for at, index in enumerate(local):
            give_way()
            name = factors.name(index)
            own = converted(f"{name}.lora_B", factors.b[index][rows], dtype).T
            b[at, :, : own.shape[1]] = own
            own = converted(f"{name}.magnitude", factors.magnitudes[index][rows], torch.float32)
            magnitudes[at, : len(own)] = own
        return cls(factors.target, list(local.values()), factors.scale, b, magnitudes)

    @property
    def nbytes(self) -> int:
        return self.b.nbytes + self.magnitudes.nbytes

    def digest(self) -> bytes:
        return hashlib.sha256(self.magnitudes.numpy().data).digest()


@dataclass(frozen=True)
class DoraJob:
    """Gives each expert a B of its own, however equal they are, and room for its gain."""

    dora: ExpertDora
    table: np.ndarray  # the layer's part

    def most_elements(self, alignment: int) -> int:
        return aligned(self.dora.b.numel() + self.dora.magnitudes.numel(), alignment)

    def run(self, buffer: Buffer) -> None:
        dora, size = self.dora, self.most_elements(buffer.alignment)
        (experts, rank, outputs), offset = dora.b.shape, buffer.claim(size)
        step = (rank + 1) * outputs
        room = buffer.data[offset : offset + experts * step].view(experts, rank + 1, outputs)
        room[:, :rank] = dora.b
        buffer.seal(offset, size)
        self.table[dora.experts, dora.target, B_WORD] = offset + step * np.arange(experts)
