"""The GPU memory for adapters: one arena, and the table that kernels read."""

import itertools
from dataclasses import dataclass

import torch

from moelora_kernels.table import A_WORD, B_WORD, ENTRY_SHAPE
from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.interface import Shards
from moelora_plugin.adapters.shards.packing import PackedAdapter
from moelora_plugin.errors import SetupError

_MOVE_BYTES = 16 * 2**20  # the temporary for a move that overlaps itself


@dataclass(frozen=True)
class _Resident:
    adapter: PackedAdapter
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.adapter.data)


class Pool:
    """Arena and table never move, so captured CUDA graphs survive every swap.

    Writes go to the current stream, so they follow the steps that read the old contents and
    precede those that read the new. A background copy waits for the first, and its caller for it.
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
        self.arenas = {  # as each layer's kernels read it, and so as its table counts offsets
            name: self.arena.view(
                torch.int8 if isinstance(shard, ExpertShard) and shard.is_int8 else dtype
            )
            for name, shard in shards.items()
        }
        ratios = torch.tensor(
            [dtype.itemsize // one.itemsize for one in self.arenas.values()], device="cpu"
        )
        self._offset_ratios = ratios.repeat_interleave(ratios.new_tensor(counts))[:, None, None]
        self._first_rows = dict(zip(shards, itertools.accumulate(counts, initial=0), strict=False))
        self._residents: dict[int, _Resident] = {}
        self._copy_stream = torch.cuda.Stream(device) if self.arena.is_cuda else None
        self._copied_pieces = torch.zeros(1, device=device).add_(0)  # loads the kernel ahead
        self._arriving: dict[int, torch.cuda.Event] = {}  # by slot

    @property
    def free_elements(self) -> int:
        return len(self.arena) - sum(len(r.adapter.data) for r in self._residents.values())

    def place(self, slot: int, adapter: PackedAdapter, background: bool = False) -> None:
        """Put `adapter` in an empty slot. Gaps between the others never keep it out.

        In the `background`, steps do not wait for the copy. None may use it until `is_ready`.
        """
        size = len(adapter.data)
        if slot in self._residents:
            raise ValueError(f"Slot {slot} is taken.")
        if size > self.free_elements:
            raise ValueError(f"{size} elements do not fit in the {self.free_elements} left.")
        resident = _Resident(adapter, self._open_gap(size))
        if background and (stream := self._copy_stream) is not None:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._copy_in(resident)
            self._arriving[slot] = stream.record_event()
        else:
            self._copy_in(resident)
        self._enter(slot, resident)

    def adapter_in(self, slot: int) -> PackedAdapter | None:
        return self._residents[slot].adapter if slot in self._residents else None

    def entry(self, slot: int, layer: str, index: int) -> list[int]:
        """As the kernels find it in the table, but with no sync. Not for experts in 8 bits."""
        if (resident := self._residents.get(slot)) is None:
            return [0] * ENTRY_SHAPE[1]
        words = resident.adapter.table[self._first_rows[layer] :].flatten(0, 1)[index].tolist()
        words[A_WORD] += resident.start
        words[B_WORD] += resident.start
        return words

    def write(self, slot: int, offset: int, values: torch.Tensor) -> None:
        """To the arena, and to the adapter in CPU memory, for the next time that it is placed."""
        resident = self._residents[slot]
        stored = self.arena[offset : offset + len(values)].copy_(values)
        # By way of unpinned memory, since a copy from the GPU must not span two pinned pieces.
        resident.adapter.data[offset - resident.start :][: len(values)].copy_(stored.cpu())

    def is_ready(self, slot: int) -> bool:
        if slot in self._arriving and self._arriving[slot].query():
            del self._arriving[slot]
        return slot not in self._arriving

    def release(self, slot: int) -> None:
        if self._residents.pop(slot, None) is not None:
            self._follow_copy(slot)
            self._arriving.pop(slot, None)
            self._table[slot].zero_()

    def _follow_copy(self, slot: int) -> None:
        if slot in self._arriving:
            torch.cuda.current_stream().wait_event(self._arriving[slot])

    def _open_gap(self, size: int) -> int:
        """Where `size` elements are free, after moving the fewest that make room for them."""
        order = sorted(self._residents.items(), key=lambda item: (item[1].start, item[1].end))
        gap_starts = [0, *(resident.end for _, resident in order)]
        gap_ends = [*(resident.start for _, resident in order), len(self.arena)]
        choices = []  # each joins the gaps from `first` to `last`
        for first in range(len(gap_starts)):
            free = 0
            for last in range(first, len(gap_starts)):
                free += gap_ends[last] - gap_starts[last]
                if free >= size:
                    choices.append((gap_ends[last] - gap_starts[first] - free, first, last))
                    break
        _, first, last = min(choices)
        start = gap_starts[first]
        for slot, resident in order[first:last]:
            if resident.start != start:
                self._move_down(slot, resident, start)
            start += len(resident.adapter.data)
        return start

    def _move_down(self, slot: int, resident: _Resident, start: int) -> None:
        self._follow_copy(slot)
        moved, distance = _Resident(resident.adapter, start), resident.start - start
        step = max(distance, _MOVE_BYTES // self.arena.itemsize)
        sources = self.arena[resident.start : resident.end].split(step)
        for source, target in zip(sources, self.arena[start : moved.end].split(step), strict=True):
            target.copy_(source if len(source) <= distance else source.clone())
        self._enter(slot, moved)

    def _copy_in(self, resident: _Resident) -> None:
        data = resident.adapter.data
        if data.is_cuda:  # it is staged, and another thread may free it before the copy has run
            data.record_stream(torch.cuda.current_stream())
        targets = cpu_memory.pieces(self.arena[resident.start : resident.end])
        for target, source in zip(targets, cpu_memory.pieces(data), strict=True):
            target.copy_(source, non_blocking=True)
            # With no kernel between the pieces, a decode step on another stream waits for them all.
            # It was so on an H100, and no test shows it.
            self._copied_pieces.add_(1)

    def _enter(self, slot: int, resident: _Resident) -> None:
        adapter = resident.adapter
        table = torch.empty_like(adapter.table, pin_memory=self.arena.is_cuda).copy_(adapter.table)
        table[..., A_WORD : B_WORD + 1].add_(resident.start).mul_(self._offset_ratios)
        self._table[slot].copy_(table, non_blocking=True)
        self._residents[slot] = resident
