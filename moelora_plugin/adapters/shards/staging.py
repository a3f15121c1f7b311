"""Pack an adapter on the GPU that its tensors are on, and move it to CPU memory afterwards.

This runs in a worker. It waits for the GPU only at the end, so it can neither name a bad tensor
nor store equal matrices once. It leaves such an adapter to `pack`, and any with more than factors.
"""

import os
import weakref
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


def has_room(device: torch.device, size: int) -> bool:
    """For so many bytes more, for a moment."""
    return device.type != "cuda" or _SHARE_OF_FREE * size <= torch.cuda.mem_get_info(device)[0]


@dataclass
class _DeviceStore:
    buffer: Buffer
    length: int
    offsets: list[int]  # of all that it holds

    def add(self, matrices: torch.Tensor) -> list[int]:
        count, rank, _ = matrices.shape
        step = aligned(rank * self.length, self.buffer.alignment)
        first = self.buffer.claim(count * step)
        self.buffer.data.as_strided(matrices.shape, (step, self.length, 1), first).copy_(matrices)
        self.offsets += (added := list(range(first, first + count * step, step)))
        return added


class _DeviceBuffer(Buffer):
    def __init__(self, data: torch.Tensor, alignment: int) -> None:
        super().__init__(data, alignment)
        # By store. Holding the stores would make a cycle, which would keep `data` on the GPU.
        self._offsets: list[list[int]] = []

    def new_store(self, length: int) -> Store:
        self._offsets.append([])
        return _DeviceStore(self, length, self._offsets[-1])

    def may_hold_copies(self) -> bool:
        """Within a store. Zeros are not counted: B starts as zeros, and does not stay so."""
        offsets = np.concatenate([np.array(own, np.int64) for own in self._offsets])
        owners = np.arange(len(self._offsets)).repeat([len(own) for own in self._offsets])
        at = torch.from_numpy(offsets[:, None] + np.arange(_SAMPLE)).to(self.data.device)
        words = self.data[at].cpu().view(torch.int64).numpy()
        keys = (words.sum(1) + owners)[words.any(1)]
        return len(np.unique(keys)) < len(keys)


def stage(
    weights: Weights, shards: Shards, dtype: torch.dtype, device: torch.device
) -> PackedAdapter | None:
    """The tensors have been read when it returns."""
    has_dora = any(one.magnitudes is not None for some in weights.experts.values() for one in some)
    has_extras = has_dora or any(one.extras.kinds for one in weights.linears.values())
    if has_extras or any(isinstance(one, ExpertShard) and one.is_int8 for one in shards.values()):
        return None
    layout = Layout(weights, shards, dtype)
    elements = layout.most_elements + _SAMPLE
    if not (layout.jobs and has_room(device, elements * dtype.itemsize)):
        return None
    buffer = _DeviceBuffer(torch.zeros(elements, dtype=dtype, device=device), layout.alignment)
    for job in layout.jobs:
        job.run(buffer)
    data = buffer.data[: buffer.used]
    if not is_finite(data) or buffer.may_hold_copies():
        return None
    # A hash would take longer than all the rest. With a random one, no other version equals it.
    return PackedAdapter(data, torch.from_numpy(layout.table), os.urandom(32), is_staged=True)


def move_to_cpu(find: weakref.ref[PackedAdapter]) -> None:
    """On any thread, unless it has been dropped. The pool may read `data` meanwhile."""
    if (adapter := find()) is not None:
        adapter.data, adapter.is_staged = cpu_memory.copy_of(adapter.data, adapter), False
    torch.cuda.empty_cache()  # a trainer in another process may need the room
