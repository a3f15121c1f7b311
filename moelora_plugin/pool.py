"""The GPU memory for adapters: one arena, and the table that kernels read."""

from dataclasses import dataclass

import torch

from moelora_kernels.table import A_WORD, B_WORD, ENTRY_SHAPE
from moelora_plugin.adapters.dense_shard import DenseShard
from moelora_plugin.adapters.matrix_store import aligned
from moelora_plugin.adapters.packing import PackedAdapter, Shards, common_alignment
from moelora_plugin.errors import SetupError


@dataclass(frozen=True)
class RankLimits:
    rank: int
    fused_gate_up_rank: int  # for a gate and an up that share one A


def largest_adapter(shards: Shards, limits: RankLimits, dense_rank: int = 0) -> int:
    """The elements of the largest adapter with experts within `limits`."""
    alignment, total = common_alignment(shards), 0

    def matrices(rank: int, *lengths: int) -> int:
        return sum(aligned(rank * length, alignment) for length in lengths)

    for shard in shards.values():
        if isinstance(shard, DenseShard):
            distinct = min(len(set(shard.parts)), len(shard.slices)) or 1  # each has its own A
            total += matrices(dense_rank, *[shard.shape.inputs] * distinct, *shard.shape.outputs)
            continue
        gate_up = projection = matrices(limits.rank, shard.hidden, shard.width)
        if shard.gated:
            fused = matrices(limits.fused_gate_up_rank, shard.hidden, shard.width, shard.width)
            gate_up = max(2 * projection, fused)
        total += shard.experts * (gate_up + projection)
    return total


@dataclass(frozen=True)
class _Resident:
    adapter: PackedAdapter
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.adapter.data)


class Pool:
    """Arena and table never move, so captured CUDA graphs survive every swap.

    All writes go to the current stream. They therefore follow the steps that read the old
    contents and precede those that read the new, with no event or sync.
    """

    def __init__(
        self,
        shards: Shards,
        slots: int,
        elements: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        counts = [shard.table_rows for shard in shards.values()]
        try:
            self.arena = torch.empty(elements, dtype=dtype, device=device)
        except RuntimeError as error:  # only on a GPU is it torch.OutOfMemoryError
            raise SetupError(
                f"The adapter pool of {elements * dtype.itemsize / 2**30:,.2f} GiB cannot be "
                f"allocated on {device}. Lower MOELORA_POOL_GB, or if that is unset, "
                "--max-loras or --max-lora-rank."
            ) from error
        self._table = torch.zeros(
            (slots, sum(counts), *ENTRY_SHAPE), dtype=torch.int64, device=device
        )
        self.tables = dict(zip(shards, self._table.split(counts, 1), strict=True))
        self._residents: dict[int, _Resident] = {}

    @property
    def free_elements(self) -> int:
        return len(self.arena) - sum(len(r.adapter.data) for r in self._residents.values())

    def place(self, slot: int, adapter: PackedAdapter) -> None:
        """Put `adapter` in an empty slot. Gaps between the others never keep it out."""
        size = len(adapter.data)
        if slot in self._residents:
            raise ValueError(f"Slot {slot} is taken.")
        if size > self.free_elements:
            raise ValueError(f"{size} elements do not fit in the {self.free_elements} left.")
        start = self._find_gap(size)
        self._write(slot, _Resident(adapter, self._compact() if start is None else start))

    def release(self, slot: int) -> None:
        if self._residents.pop(slot, None) is not None:
            self._table[slot].zero_()

    def _by_address(self) -> list[tuple[int, _Resident]]:
        return sorted(self._residents.items(), key=lambda item: (item[1].start, item[1].end))

    def _find_gap(self, size: int) -> int | None:
        start = 0
        for _, resident in self._by_address():
            if resident.start - start >= size:
                return start
            start = max(start, resident.end)
        return start if len(self.arena) - start >= size else None

    def _compact(self) -> int:
        """Close the gaps, and return where the free space starts."""
        start = 0
        for slot, resident in self._by_address():
            if resident.start != start:
                # From the host's copy: a move within the arena could overlap itself.
                self._write(slot, _Resident(resident.adapter, start))
            start += len(resident.adapter.data)
        return start

    def _write(self, slot: int, resident: _Resident) -> None:
        adapter = resident.adapter
        self.arena[resident.start : resident.end].copy_(adapter.data, non_blocking=True)
        table = torch.empty_like(adapter.table, pin_memory=self.arena.is_cuda).copy_(adapter.table)
        table[..., [A_WORD, B_WORD]] += resident.start
        self._table[slot].copy_(table, non_blocking=True)
        self._residents[slot] = resident
