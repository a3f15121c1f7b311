"""Write factors into one flat buffer, each distinct matrix once."""

import hashlib
import threading
from typing import Protocol

import numpy as np
import torch

from moelora_plugin.adapters.values import is_finite


class NotFiniteError(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


def aligned(elements: int, alignment: int) -> int:
    return -(-elements // alignment) * alignment


class Store(Protocol):
    """For one thread, and matrices whose rows are padded to one length."""

    def add(self, matrices: torch.Tensor) -> list[int]:
        """The offset of each of `matrices` [count, rank, at most length]."""


class Buffer:
    """Hands out its space to several threads. Every matrix starts on a multiple of `alignment`."""

    def __init__(self, data: torch.Tensor, alignment: int) -> None:
        self.data, self.alignment, self.used = data, alignment, 0
        self._lock = threading.Lock()
        self._digests: dict[int, bytes] = {}  # by the offset of each claim

    def claim(self, elements: int) -> int:
        with self._lock:
            self.used += elements
            return self.used - elements

    def new_store(self, length: int) -> Store:
        return MatrixStore(self, length)

    def seal(self, offset: int, elements: int) -> None:
        """Once a claim is written, while it is still in the processor's cache."""
        written = self.data[offset : offset + elements].view(torch.uint8)
        self._digests[offset] = hashlib.sha256(written.numpy().data).digest()

    def identify(self, offsets: np.ndarray) -> bytes:
        """Stands for the matrices at `offsets`, in whatever order threads claimed their space."""
        starts = np.array(sorted(self._digests), np.int64)
        digests = np.array([self._digests[start] for start in starts.tolist()], "S32")
        claims = np.searchsorted(starts, offsets, side="right") - 1
        return digests[claims].tobytes() + (offsets - starts[claims]).tobytes()


class MatrixStore:
    """A `Store` in CPU memory."""

    def __init__(self, buffer: Buffer, length: int) -> None:
        self._buffer, self._length = buffer, length
        self._offsets: dict[tuple[int, bytes], int] = {}  # by rank and a sample or a digest

    def add(self, matrices: torch.Tensor) -> list[int]:
        matrices = matrices.cpu()
        _, rank, used = matrices.shape
        samples = matrices[:, 0, :: max(1, used // 16)].to(self._buffer.data.dtype).float().numpy()
        keys = [(rank, sample.tobytes()) for sample in samples]
        if len(set(keys)) == len(keys) and self._offsets.keys().isdisjoint(keys):
            offsets = self._write(matrices, 0)
            self._offsets.update(zip(keys, offsets, strict=True))
            return offsets
        return [self._add_one(matrices[i], key, i) for i, key in enumerate(keys)]

    def _add_one(self, matrix: torch.Tensor, key: tuple[int, bytes], index: int) -> int:
        if key in self._offsets:
            values = matrix.to(self._buffer.data.dtype)
            if torch.equal(values, self._view(self._offsets[key], 1, *matrix.shape)[0]):
                return self._offsets[key]
            # Alike only in the sample, as factors with blocks of zeros are.
            key = key[0], hashlib.sha256(values.float().contiguous().numpy().data).digest()
        if key not in self._offsets:
            (self._offsets[key],) = self._write(matrix[None], index)
        return self._offsets[key]

    def _step(self, rank: int) -> int:
        return aligned(rank * self._length, self._buffer.alignment)

    def _view(self, offset: int, count: int, rank: int, used: int) -> torch.Tensor:
        strides = self._step(rank), self._length, 1
        return self._buffer.data.as_strided((count, rank, used), strides, offset)

    def _write(self, matrices: torch.Tensor, first_index: int) -> list[int]:
        count, rank, used = matrices.shape
        step = self._step(rank)
        offset = self._buffer.claim(count * step)
        written = self._view(offset, count, rank, used).copy_(matrices)
        if not is_finite(written):
            raise NotFiniteError(first_index + [*map(is_finite, written)].index(False))
        self._buffer.seal(offset, count * step)
        return list(range(offset, offset + count * step, step))
