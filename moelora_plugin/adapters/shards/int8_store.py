"""Round factors to 8 bits, with a scale for each rank, and write each distinct matrix once."""

import hashlib

import torch

from moelora_plugin.adapters.shards.matrix_store import Buffer, NotFiniteError, aligned

_LEVELS = 127


def int8_elements(rank: int, length: int, alignment: int) -> int:
    """Of the buffer, for one matrix with its scales. Each element has two bytes or more."""
    return aligned(rank, alignment) + aligned(-(-rank * length // 2), alignment)


class Int8Store:
    """A `Store`. `moelora_kernels.table` describes the layout."""

    def __init__(self, buffer: Buffer, length: int) -> None:
        self._buffer, self._length = buffer, length
        self._offsets: dict[tuple[int, bytes], int] = {}  # by rank and digest

    def add(self, matrices: torch.Tensor) -> list[int]:
        """The offset of the values of each of `matrices` [count, rank, at most length]."""
        buffer, rank = self._buffer, matrices.shape[1]
        lead = aligned(rank, buffer.alignment)
        records = self._round(matrices.cpu(), lead * buffer.data.itemsize)
        keys = [(rank, hashlib.sha256(record.data).digest()) for record in records.numpy()]
        if new := {key: index for index, key in enumerate(keys) if key not in self._offsets}:
            step = int8_elements(rank, self._length, buffer.alignment)
            offset = buffer.claim(size := len(new) * step)
            written = buffer.data[offset : offset + size].view(torch.int8).view(len(new), -1)
            torch.index_select(records, 0, torch.tensor([*new.values()]), out=written)
            buffer.seal(offset, size)
            self._offsets.update(zip(new, range(offset + lead, offset + size, step), strict=True))
        return [self._offsets[key] for key in keys]

    def _round(self, matrices: torch.Tensor, lead_bytes: int) -> torch.Tensor:
        """The bytes of each matrix, as the buffer will hold them."""
        (count, rank, used), data = matrices.shape, self._buffer.data
        values = torch.zeros((count, rank, self._length), dtype=torch.float32)
        values[..., :used] = matrices
        largest = values.abs().amax(2)
        if not (is_finite := largest.to(data.dtype).isfinite().all(1)).all():
            raise NotFiniteError(is_finite.tolist().index(False))
        scales = (largest / _LEVELS).bfloat16()
        values /= scales.float().clamp(min=torch.finfo(torch.float32).tiny)[..., None]
        size = int8_elements(rank, self._length, self._buffer.alignment) * data.itemsize
        records = torch.zeros((count, size), dtype=torch.int8)
        records[:, lead_bytes - 2 * rank : lead_bytes] = scales.view(torch.int8)
        rounded = values.round_().clamp_(-_LEVELS, _LEVELS).flatten(1)
        records[:, lead_bytes : lead_bytes + rank * self._length] = rounded
        return records
