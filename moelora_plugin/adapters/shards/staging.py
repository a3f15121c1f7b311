"""Pack an adapter on the GPU that its tensors are on, and move it to CPU memory afterwards.

This runs in a worker. It waits for the GPU only at the end, so it can neither name a bad tensor
nor store equal matrices once. It leaves such an adapter to `pack`, and any with more than factors.
"""

import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.interface import Shards, Weights
from moelora_plugin.adapters.shards.matrix_store import Buffer, Store, aligned
from moelora_plugin.adapters.shards.packing import Layout, PackedAdapter
from moelora_plugin.adapters.values import is_finite

_SAMPLE = 8  # elements at the start of a matrix
_SHARE_OF_FREE = 4  # what is free also has to hold the activations of a step

_Copy = tuple[torch.Tensor, tuple[int, int, int], int]  # matrices, and their strides and offset


def has_room(device: torch.device, size: int) -> bool:
    """For so many bytes more, for a moment."""
    return device.type != "cuda" or _SHARE_OF_FREE * size <= torch.cuda.mem_get_info(device)[0]


@dataclass
class _PlannedStore:
    buffer: Buffer
    length: int
    offsets: list[int]  # of all that it holds
    copies: list[_Copy]

    def add(self, matrices: torch.Tensor) -> list[int]:
        count, rank, _ = matrices.shape
        step = aligned(rank * self.length, self.buffer.alignment)
        first = self.buffer.claim(count * step)
        self.copies.append((matrices, (step, self.length, 1), first))
        self.offsets += (added := list(range(first, first + count * step, step)))
        return added


class _PlannedBuffer(Buffer):
    """It holds no values, and notes the copies that would fill it."""

    def __init__(self, dtype: torch.dtype, alignment: int) -> None:
        super().__init__(torch.empty(0, dtype=dtype), alignment)
        self.copies: list[_Copy] = []
        self.offsets: list[list[int]] = []  # by store

    def new_store(self, length: int) -> Store:
        self.offsets.append([])
        return _PlannedStore(self, length, self.offsets[-1], self.copies)


class StagingPlan:
    """The copies that pack an adapter. Which they are does not depend on its values."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        buffer = _PlannedBuffer(dtype, layout.alignment)
        for job in layout.jobs:
            job.run(buffer)
        self._copies, self._elements, self._dtype = buffer.copies, buffer.used, dtype
        self._table = torch.from_numpy(layout.table)
        self._offsets = np.concatenate([np.array(own, np.int64) for own in buffer.offsets])
        self._stores = np.arange(len(buffer.offsets)).repeat([len(own) for own in buffer.offsets])

    @property
    def sources(self) -> list[torch.Tensor]:
        return [source for source, _, _ in self._copies]

    def run(self, device: torch.device, sources: Iterable[torch.Tensor]) -> PackedAdapter | None:
        """`sources` are its own, or others like them. They have been read when it returns."""
        if not has_room(device, self._elements * self._dtype.itemsize):
            return None
        data = torch.zeros(self._elements + _SAMPLE, dtype=self._dtype, device=device)
        for (_, strides, offset), source in zip(self._copies, sources, strict=True):
            data.as_strided(source.shape, strides, offset).copy_(source)
        if not is_finite(data) or self._may_hold_copies(data):
            return None
        # A hash would take longer than all the rest. With a random one, no other version equals it.
        return PackedAdapter(data[: self._elements], self._table, os.urandom(32), is_staged=True)

    def _may_hold_copies(self, data: torch.Tensor) -> bool:
        """Within a store. Zeros are not counted: B starts as zeros, and does not stay so."""
        at = torch.from_numpy(self._offsets).to(data.device)
        words = data.unfold(0, _SAMPLE, 1)[at].cpu().contiguous().view(torch.int64).numpy()
        keys = np.sort((words.sum(1) + self._stores)[words.any(1)])
        return bool((keys[1:] == keys[:-1]).any())


def plan_staging(
    weights: Weights, shards: Shards, dtype: torch.dtype, device: torch.device
) -> StagingPlan | None:
    has_dora = any(one.magnitudes is not None for some in weights.experts.values() for one in some)
    has_extras = has_dora or any(one.extras.kinds for one in weights.linears.values())
    if has_extras or any(isinstance(one, ExpertShard) and one.is_int8 for one in shards.values()):
        return None
    layout = Layout(weights, shards, dtype)
    if not (layout.jobs and has_room(device, layout.most_elements * dtype.itemsize)):
        return None
    return StagingPlan(layout, dtype)


def stage(
    weights: Weights, shards: Shards, dtype: torch.dtype, device: torch.device
) -> PackedAdapter | None:
    plan = plan_staging(weights, shards, dtype, device)
    return plan.run(device, plan.sources) if plan else None


def move_to_cpu(find: weakref.ref[PackedAdapter]) -> None:
    """On any thread, unless it has been dropped. The pool may read `data` meanwhile."""
    if (adapter := find()) is not None:
        adapter.data, adapter.is_staged = cpu_memory.copy_of(adapter.data, adapter), False
    torch.cuda.empty_cache()  # a trainer in another process may need the room
