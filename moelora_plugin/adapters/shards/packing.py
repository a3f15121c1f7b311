"""Cut this rank's shard out of a canonical adapter, and lay it out as the pool holds it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np
import torch

from moelora_kernels.table import (
    A_WORD,
    B_WORD,
    ENTRY_SHAPE,
    RANK_WORD,
    SCALE_WORD,
)
from moelora_plugin.adapters import cpu_memory
from moelora_plugin.adapters.canonical import (
    CanonicalAdapter,
    Classifier,
    LinearFactors,
)
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.expert_dora import DoraJob, ExpertDora
from moelora_plugin.adapters.shards.interface import Job, Shards, Weights
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.adapters.shards.matrix_store import Buffer
from moelora_plugin.adapters.shards.vectors import Vectors

_MAX_THREADS = 8


def common_alignment(shards: Shards) -> int:
    """Of every matrix, and so of every adapter's size: no layer may misalign the next."""
    return max((shard.alignment for shard in shards.values()), default=1)


def largest_adapter(shards: Shards, limits: RankLimits, linear_rank: int = 0) -> int:
    """The elements of the largest adapter with experts within `limits`."""
    alignment = common_alignment(shards)
    return sum(shard.largest(limits, linear_rank, alignment) for shard in shards.values())


@dataclass(eq=False)
class PackedAdapter:
    data: torch.Tensor  # flat; in CPU memory, unless it is staged on the GPU
    table: torch.Tensor  # [every layer's rows, targets, words]; offsets are into `data`
    digest: bytes  # differs for other factors; `pack` gives equal ones the same
    # By layer and slice. `data` has only the room for what the pool derives from them.
    vectors: Mapping[str, Mapping[int, Vectors]] = field(default_factory=dict)
    expert_dora: Mapping[str, Sequence[ExpertDora]] = field(default_factory=dict)  # by layer
    is_staged: bool = False

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def cpu_bytes(self) -> int:
        return self.nbytes + sum(one.nbytes for some in self.expert_dora.values() for one in some)

    @property
    def needs_base_weights(self) -> bool:
        return bool(self.vectors or self.expert_dora)


def _run_side_by_side(jobs: list[Job], run: Callable[[Job], None]) -> None:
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


def _digest(table: np.ndarray, buffer: Buffer, vectors: Iterable[Vectors | ExpertDora]) -> bytes:
    offsets = table[table[..., RANK_WORD] > 0][:, [A_WORD, B_WORD]]
    ranks_and_scales = table[..., [RANK_WORD, SCALE_WORD]].tobytes()
    trained = b"".join(one.digest() for one in vectors)
    return hashlib.sha256(ranks_and_scales + buffer.identify(offsets) + trained).digest()


class Layout:
    """The jobs that store an adapter, and the table that they fill."""

    def __init__(self, weights: Weights, shards: Shards, dtype: torch.dtype) -> None:
        rows, first = sum(shard.table_rows for shard in shards.values()), 0
        self.table, self.jobs = np.zeros((rows, *ENTRY_SHAPE), np.int64), list[Job]()
        self.vectors: dict[str, Mapping[int, Vectors]] = {}
        self.dora: dict[str, Sequence[ExpertDora]] = {}
        for name, shard in shards.items():
            added = shard.jobs(name, weights, self.table[first : first + shard.table_rows], dtype)
            self.jobs += added
            first += shard.table_rows
            if found := [job.dora for job in added if isinstance(job, DoraJob)]:
                self.dora[name] = found
            if isinstance(shard, LinearShard) and (own := shard.vectors(name, weights.linears)):
                self.vectors[name] = own
        self.alignment = common_alignment(shards)
        self.most_elements = sum(job.most_elements(self.alignment) for job in self.jobs)


def pack(
    experts: CanonicalAdapter,
    shards: Shards,
    dtype: torch.dtype,
    *,
    linears: Mapping[str, LinearFactors] | None = None,
    classifiers: Mapping[str, Classifier] | None = None,
    pin_memory: bool = False,
) -> PackedAdapter:
    """In CPU memory."""
    layout = Layout(Weights(experts, linears or {}, classifiers or {}), shards, dtype)
    buffer = Buffer(cpu_memory.reserve(layout.most_elements, dtype), layout.alignment)
    _run_side_by_side(layout.jobs, lambda job: job.run(buffer))
    trained = chain[Vectors | ExpertDora](
        *(some.values() for some in layout.vectors.values()), *layout.dora.values()
    )
    data, digest = buffer.data[: buffer.used], _digest(layout.table, buffer, trained)
    table = torch.from_numpy(layout.table)
    packed = PackedAdapter(data, table, digest, layout.vectors, layout.dora)
    if pin_memory:
        cpu_memory.pin(packed.data, packed)
    return packed
