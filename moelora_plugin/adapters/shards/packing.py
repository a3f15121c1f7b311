"""Cut this rank's shard out of a canonical adapter, and lay it out as the pool holds it."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from moelora_kernels.moe.layer import LayerShape
from moelora_kernels.table import (
    A_WORD,
    B_WORD,
    ENTRY_SHAPE,
    RANK_WORD,
    SCALE_WORD,
    Target,
    scale_bits,
)
from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.canonical import (
    CanonicalAdapter,
    ExpertGeometry,
    Factors,
    LinearFactors,
    Matrices,
    stacked,
)
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.adapters.shards.matrix_store import Buffer, MatrixStore, NotFiniteError, aligned
from moelora_plugin.adapters.values import not_finite

_MAX_THREADS = 8
_CHUNK_ELEMENTS = 1 << 22  # bounds each thread's temporary copy


@dataclass(frozen=True)
class LayerShard:
    """What this rank holds of one MoE layer. The host may pad `hidden` and `width`."""

    experts: int
    hidden: int
    width: int
    gated: bool
    local_expert: Mapping[int, int]  # by the expert's number in the whole model
    columns: slice  # of the whole expert width

    @classmethod
    def whole(cls, shape: LayerShape | ExpertGeometry) -> "LayerShard":
        local = {expert: expert for expert in range(shape.experts)}
        gated = shape.activation.gated
        return cls(shape.experts, shape.hidden, shape.width, gated, local, slice(None))

    @property
    def table_rows(self) -> int:
        return self.experts

    @property
    def alignment(self) -> int:
        return math.gcd(8, self.hidden, self.width)


# By the layer's name, in the order of the pool's table.
Shards = Mapping[str, LayerShard | LinearShard]


def common_alignment(shards: Shards) -> int:
    """Of every matrix, and so of every adapter's size: no layer may misalign the next."""
    return max((shard.alignment for shard in shards.values()), default=1)


@dataclass(frozen=True)
class PackedAdapter:
    data: torch.Tensor  # flat
    table: torch.Tensor  # [every layer's rows, targets, words]; offsets are into `data`
    digest: bytes  # equal for equal factors

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class _ExpertJob:
    """One side of the factors that can be copies of each other: gate and up, or down."""

    factors: list[Factors]
    word: int  # A_WORD or B_WORD
    shard: LayerShard
    table: np.ndarray  # the layer's part

    @property
    def spans_width(self) -> bool:
        return (self.factors[0].target is Target.DOWN) == (self.word == A_WORD)

    @property
    def length(self) -> int:
        return self.shard.width if self.spans_width else self.shard.hidden

    def side(self, factors: Factors) -> Matrices:
        return factors.a if self.word == A_WORD else factors.b

    def most_elements(self, alignment: int) -> int:
        return sum(
            min(len(self.side(f)), self.shard.experts) * aligned(f.rank * self.length, alignment)
            for f in self.factors
        )

    def _cut(self, matrices: Matrices, indices: list[int]) -> torch.Tensor:
        """[len(indices), rank, this rank's columns]"""
        if isinstance(matrices, torch.Tensor) and indices[-1] - indices[0] == len(indices) - 1:
            values = matrices[indices[0] : indices[-1] + 1].cpu()
        else:
            values = stacked([matrices[index] for index in indices]).cpu()
        values = values if self.word == A_WORD else values.transpose(1, 2)
        return values[..., self.shard.columns] if self.spans_width else values

    def _store(
        self, store: MatrixStore, factors: Factors, kept: list[int], dtype: torch.dtype
    ) -> list[int]:
        matrices, offsets = self.side(factors), []
        indices = kept if len(matrices) > 1 else [0]
        step = max(1, _CHUNK_ELEMENTS // matrices[0].numel())
        for start in range(0, len(indices), step):
            give_way()
            try:
                offsets += store.add(self._cut(matrices, indices[start : start + step]))
            except NotFiniteError as error:
                index = indices[start + error.index]
                name = f"{factors.name(index)}.lora_{'A' if self.word == A_WORD else 'B'}"
                raise not_finite(name, matrices[index], dtype) from None
        return offsets

    def run(self, buffer: Buffer) -> None:
        store, local = MatrixStore(buffer, self.length), self.shard.local_expert
        stored: dict[tuple[int, ...], list[int]] = {}  # a fused gate_up has one A: read it once
        for factors in self.factors:
            if kept := [index for index, expert in enumerate(factors.experts) if expert in local]:
                identity = (id(self.side(factors)), *kept)
                if identity not in stored:
                    stored[identity] = self._store(store, factors, kept, buffer.data.dtype)
                entries = [local[factors.experts[index]] for index in kept], factors.target
                self.table[*entries, self.word] = stored[identity]
                self.table[*entries, RANK_WORD] = factors.rank
                self.table[*entries, SCALE_WORD] = scale_bits(factors.scale)


@dataclass(frozen=True)
class _LinearJob:
    """One linear layer."""

    entries: dict[int, tuple[LinearFactors, torch.Tensor]]  # as `LinearShard.entries` gives them
    shard: LinearShard
    table: np.ndarray  # the layer's part

    def most_elements(self, alignment: int) -> int:
        return sum(
            aligned(factors.rank * length, alignment)
            for factors, b in self.entries.values()
            for length in (len(self.shard.columns), len(b))
        )

    def run(self, buffer: Buffer) -> None:
        def store(into: MatrixStore, matrix: torch.Tensor, name: str) -> int:
            try:
                return into.add(matrix.cpu()[None])[0]
            except NotFiniteError:
                raise not_finite(name, matrix, buffer.data.dtype) from None

        columns = self.shard.columns
        shared = MatrixStore(buffer, len(columns))  # so that slices with one A store it once
        for index, (factors, b) in self.entries.items():
            give_way()
            a, entry = factors.a[:, columns.start : columns.stop], divmod(index, len(Target))
            words = self.table[entry]
            words[A_WORD] = store(shared, a, f"{factors.source}.lora_A")
            words[B_WORD] = store(MatrixStore(buffer, len(b)), b.T, f"{factors.source}.lora_B")
            words[RANK_WORD], words[SCALE_WORD] = factors.rank, scale_bits(factors.scale)


_Job = _ExpertJob | _LinearJob


def _check_scale(name: str, scale: float, dtype: torch.dtype) -> None:
    if abs(scale) > torch.finfo(dtype).max:
        value = torch.tensor(scale, dtype=torch.float64)
        raise not_finite(f"{name}, scaled by lora_alpha", value, dtype)


def _run_side_by_side(jobs: list[_Job], run: Callable[[_Job], None]) -> None:
    """Torch's own threads do not share out a gather of many small tensors."""
    threads, torch_threads = (
        min(_MAX_THREADS, len(os.sched_getaffinity(0))),
        torch.get_num_threads(),
    )
    try:
        with ThreadPoolExecutor(threads, "moelora-pack", torch.set_num_threads, (1,)) as pool:
            contexts = [copy_context() for _ in jobs]  # they carry the read's pauses
            list(pool.map(Context.run, contexts, repeat(run), jobs))
    finally:
        torch.set_num_threads(torch_threads)  # the default for threads to come


def _digest(table: np.ndarray, buffer: Buffer) -> bytes:
    offsets = table[table[..., RANK_WORD] > 0][:, [A_WORD, B_WORD]]
    ranks_and_scales = table[..., [RANK_WORD, SCALE_WORD]].tobytes()
    return hashlib.sha256(ranks_and_scales + buffer.identify(offsets)).digest()


def pack(
    experts: CanonicalAdapter,
    shards: Shards,
    dtype: torch.dtype,
    *,
    dense: Mapping[str, LinearFactors] | None = None,
    pin_memory: bool = False,
) -> PackedAdapter:
    table = np.zeros((sum(shard.table_rows for shard in shards.values()), *ENTRY_SHAPE), np.int64)
    jobs: list[_Job] = []
    first = 0
    for name, shard in shards.items():
        part, first = table[first : first + shard.table_rows], first + shard.table_rows
        if isinstance(shard, LinearShard):
            if entries := shard.entries(name, dense or {}):
                jobs.append(_LinearJob(entries, shard, part))
            for one, _ in entries.values():
                _check_scale(one.source, one.scale, dtype)
            continue
        for is_down in (False, True):
            group = [f for f in experts.get(name, ()) if (f.target is Target.DOWN) == is_down]
            jobs += [_ExpertJob(group, word, shard, part) for word in (A_WORD, B_WORD) if group]
            for factors in group:
                _check_scale(factors.name(), factors.scale, dtype)

    alignment = common_alignment(shards)
    elements = sum(job.most_elements(alignment) for job in jobs)
    buffer = Buffer(cpu_memory.reserve(elements, dtype), alignment)
    _run_side_by_side(jobs, lambda job: job.run(buffer))
    packed = PackedAdapter(
        buffer.data[: buffer.used], torch.from_numpy(table), _digest(table, buffer)
    )
    if pin_memory:
        cpu_memory.pin(packed.data, packed)
    return packed
