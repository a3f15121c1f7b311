"""Store a layer's vectors and replaced rows. `moelora_kernels.linear.layer` has their entries."""

from dataclasses import dataclass

import numpy as np
import torch

from moelora_kernels.linear.layer import WITH_BASE, WITHOUT_BASE
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.shards.matrix_store import Buffer, aligned
from moelora_plugin.adapters.shards.vectors import Vectors
from moelora_plugin.adapters.values import is_finite, not_finite

ROWS_ALIGNMENT = 8  # so that their int32 numbers are aligned in any arena
_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class VectorsJob:
    """Only makes room. The pool fills it, from the base weights as they are by then."""

    vectors: Vectors
    entry: np.ndarray

    def most_elements(self, alignment: int) -> int:
        return 2 * aligned(self.vectors.size, alignment)

    def run(self, buffer: Buffer) -> None:
        vectors, size = self.vectors, self.most_elements(buffer.alignment)
        for one in (vectors.magnitude, vectors.bias, vectors.added_bias):
            if one is not None and not is_finite(one.to(buffer.data.dtype)):
                raise not_finite(vectors.source, one, buffer.data.dtype)
        offset = buffer.claim(size)
        buffer.seal(offset, size)
        use = WITHOUT_BASE if vectors.replaces_base else WITH_BASE
        self.entry[:] = offset, offset + size // 2, use, 0


@dataclass(frozen=True)
class RowsJob:
    source: str
    numbers: torch.Tensor | None  # among this rank's rows; None for its first ones
    rows: torch.Tensor
    entry: np.ndarray

    @classmethod
    def of(cls, factors: LinearFactors, own: range, entry: np.ndarray) -> "RowsJob":
        weight, tokens = factors.extras.weight, factors.extras.tokens
        assert weight is not None
        if tokens is None:
            return cls(factors.source, None, weight[own.start : own.stop], entry)
        is_own = (tokens >= own.start) & (tokens < own.stop)
        return cls(factors.source, tokens[is_own] - own.start, weight[is_own], entry)

    def _numbers_size(self, alignment: int) -> int:
        """Two elements for each are enough in any dtype."""
        return 0 if self.numbers is None else aligned(2 * len(self.numbers), alignment)

    def most_elements(self, alignment: int) -> int:
        return self._numbers_size(alignment) + aligned(self.rows.numel(), alignment)

    def run(self, buffer: Buffer) -> None:
        count, size = len(self.rows), self.most_elements(buffer.alignment)
        numbers_at = buffer.claim(size)
        rows_at = numbers_at + self._numbers_size(buffer.alignment)
        if count and self.numbers is not None:
            buffer.data[numbers_at:rows_at].view(torch.int32)[:count] = self.numbers.cpu()
        stored = buffer.data[rows_at : rows_at + self.rows.numel()].view_as(self.rows)
        step = max(1, _CHUNK_ELEMENTS // self.rows.shape[1])
        for target, saved in zip(stored.split(step), self.rows.split(step), strict=True):
            give_way()
            if not is_finite(target.copy_(saved)):
                raise not_finite(f"{self.source}.weight", saved, buffer.data.dtype)
        if count:
            buffer.seal(numbers_at, size)
            self.entry[:] = numbers_at, rows_at, count, self.numbers is None
