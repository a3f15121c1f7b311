"""What this rank holds of a linear layer, and which of an adapter's factors go where in it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from moelora_kernels.linear.layer import ROWS_ENTRY, LinearShape
from moelora_kernels.table import (
    A_WORD,
    B_WORD,
    RANK_WORD,
    SCALE_WORD,
    Target,
    scale_word,
)
from moelora_plugin.adapters.canonical import (
    LinearFactors,
)
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards import extra_jobs
from moelora_plugin.adapters.shards.interface import Job, Weights
from moelora_plugin.adapters.shards.matrix_store import Buffer, NotFiniteError, Store, aligned
from moelora_plugin.adapters.shards.vectors import Vectors
from moelora_plugin.adapters.values import check_scale, not_finite
from moelora_plugin.errors import AdapterError


@dataclass(frozen=True)
class Slice:
    """A run of a layer's outputs that is sharded on its own, such as q, k or v."""

    size: int  # whole, as a trainer saw it
    rows: Sequence[int]  # this rank's, in the order in which the host holds them

    def take(self, b: torch.Tensor) -> torch.Tensor:
        rows = self.rows
        return b[rows.start : rows.stop] if isinstance(rows, range) else b[list(rows)]


def share(size: int, index: int, shares: int) -> range:
    return range(index * size // shares, (index + 1) * size // shares)


def column_slices(
    sizes: Sequence[int], copies: Mapping[int, int], rank: int, ranks: int
) -> list[Slice]:
    """Hosts count a slice's rows once for each of its `copies`, as with repeated KV heads."""
    counts = [copies.get(index, 1) for index in range(len(sizes))]
    return [
        Slice(size // count, share(size // count, rank // count, ranks // count))
        for size, count in zip(sizes, counts, strict=True)
    ]


def adapted_twice(whole: str, part: str) -> AdapterError:
    return AdapterError(f"{whole!r} and {part!r} adapt the same weight. Remove one.")


def _as_factors(factors: LinearFactors) -> LinearFactors:
    if (weight := factors.extras.weight) is None:
        return factors
    if factors.rank:
        weight = weight.float() + factors.scale * factors.b.float() @ factors.a.float()
    return replace(factors, a=weight, b=torch.eye(len(weight)), scale=1.0)


@dataclass(frozen=True)
class LinearShard:
    columns: range  # of the whole A
    slices: tuple[Slice, ...]
    parts: tuple[str, ...]  # the modules that the host has merged into this layer, if any
    dtype: torch.dtype
    takes_weight: bool = False  # whole, as factors of full rank
    tokens: range | None = None  # of an embedding or a head: this rank's rows of the base weight

    @classmethod
    def whole(cls, inputs: int, outputs: int, dtype: torch.dtype) -> "LinearShard":
        return cls(range(inputs), (Slice(outputs, range(outputs)),), (), dtype)

    @cached_property
    def shape(self) -> LinearShape:
        """With no parts, one factor spans every slice, and the kernels see them as one."""
        outputs = tuple(len(one.rows) for one in self.slices)
        return LinearShape(
            len(self.columns), outputs if self.parts else (sum(outputs),), self.dtype
        )

    @property
    def table_rows(self) -> int:
        return self.shape.table_rows

    @property
    def alignment(self) -> int:
        return self.shape.alignment if self.tokens is None else extra_jobs.ROWS_ALIGNMENT

    def highest_rank(self, limit: int) -> int:
        return max(limit, sum(self.shape.outputs)) if self.takes_weight else limit

    def largest(self, limits: RankLimits, linear_rank: int, alignment: int) -> int:
        """Without replaced rows, which may be as large as all the rest."""
        inputs, outputs = self.shape.inputs, self.shape.outputs
        rank = self.highest_rank(linear_rank) if inputs else 0
        sizes = [size for one in outputs for size in (rank * inputs, rank * one, one, one)]
        return sum(aligned(size, alignment) for size in sizes)

    def jobs(
        self, name: str, weights: Weights, table: np.ndarray, dtype: torch.dtype
    ) -> Sequence[Job]:
        own = {one: weights.linears[one] for one in (name, *self.parts) if one in weights.linears}
        served = {one: _as_factors(own[one]) for one in own} if self.takes_weight else own
        entries = {at: one for at, one in self.entries(name, served).items() if one[0].rank}
        for factors, _ in entries.values():
            check_scale(factors.source, factors.scale, dtype)
        jobs: list[Job] = [_LinearJob(entries, self, table)] if entries else []
        by_entry = table.reshape(-1, table.shape[-1])
        for index, vectors in self.vectors(name, own).items():
            jobs.append(extra_jobs.VectorsJob(vectors, by_entry[len(self.shape.outputs) + index]))
        if self.tokens is not None and name in own and own[name].extras.weight is not None:
            jobs.append(extra_jobs.RowsJob.of(own[name], self.tokens, by_entry[ROWS_ENTRY]))
        return jobs

    def vectors(self, name: str, linears: Mapping[str, LinearFactors]) -> dict[int, Vectors]:
        """For each slice of `shape` that has any."""
        own = {one: linears[one] for one in (name, *self.parts) if one in linears}
        if not any(one.extras.kinds for one in own.values()):
            return {}
        numbered = {key: replace(f, b=torch.arange(len(f.b))[:, None]) for key, f in own.items()}
        found = {
            index: Vectors.of(factors, rows[:, 0], self.takes_weight)
            for index, (factors, rows) in self.entries(name, numbered).items()
        }
        return {index: vectors for index, vectors in found.items() if vectors}

    def entries(
        self, name: str, linears: Mapping[str, LinearFactors]
    ) -> dict[int, tuple[LinearFactors, torch.Tensor]]:
        """For each adapted slice of `shape`: its factors, and this rank's rows of their B."""
        found: dict[int, tuple[LinearFactors, torch.Tensor]] = {}
        for factors, covered in self._runs(name, linears):
            slices = [self.slices[index] for index in covered]
            wholes = factors.b.split([one.size for one in slices])
            own = [one.take(b) for b, one in zip(wholes, slices, strict=True)]
            if not self.parts:
                return {0: (factors, own[0] if len(own) == 1 else torch.cat(own))}
            found |= {index: (factors, b) for index, b in zip(covered, own, strict=True) if len(b)}
        return found

    def _runs(
        self, name: str, linears: Mapping[str, LinearFactors]
    ) -> list[tuple[LinearFactors, range]]:
        """The slices that each factor covers. A part may cover several: its rows tell which."""
        count = len(self.slices)
        given = {index: linears[part] for index, part in enumerate(self.parts) if part in linears}
        if name in linears:
            if given:
                raise adapted_twice(name, self.parts[min(given)])
            return [(linears[name], range(count))]
        if not given:
            return []
        sizes, fitting = [one.size for one in self.slices], set()
        for cuts in itertools.combinations(range(1, count), len(self.parts) - 1):
            edges = (0, *cuts, count)
            if all(sum(sizes[edges[i] : edges[i + 1]]) == len(one.b) for i, one in given.items()):
                fitting.add(tuple(range(edges[i], edges[i + 1]) for i in given))
        if len(fitting) != 1:
            outputs = {one.source: len(one.b) for one in given.values()}
            raise AdapterError(
                f"The outputs {outputs} do not line up in exactly one way with the slices {sizes} "
                f"of this model's {name!r}. Serve the base model that the adapter was trained on."
            )
        runs = []
        for factors, covered in zip(given.values(), fitting.pop(), strict=True):
            if not factors.pieces:
                runs.append((factors, covered))
            runs += [(one, covered[at : at + 1]) for at, one in enumerate(factors.pieces)]
        return runs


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
        def store(into: Store, matrix: torch.Tensor, name: str) -> int:
            try:
                return into.add(matrix[None])[0]
            except NotFiniteError:
                raise not_finite(name, matrix, buffer.data.dtype) from None

        columns = self.shard.columns
        shared, stored = buffer.new_store(len(columns)), {}  # slices with one A store it once
        for index, (factors, b) in self.entries.items():
            give_way()
            a, entry = factors.a[:, columns.start : columns.stop], divmod(index, len(Target))
            words = self.table[entry]
            if id(factors.a) not in stored:
                stored[id(factors.a)] = store(shared, a, f"{factors.source}.lora_A")
            words[A_WORD] = stored[id(factors.a)]
            words[B_WORD] = store(buffer.new_store(len(b)), b.T, f"{factors.source}.lora_B")
            words[RANK_WORD], words[SCALE_WORD] = factors.rank, scale_word(factors.scale)


@dataclass(frozen=True)
class Slicing:
    shard: LinearShard
    first_input: int = 0  # where the shard's columns start in this rank's input
    first_output: int = 0  # and its rows in this rank's output
    is_reduced: bool = False  # whether the ranks add up their shrinks before they expand
    part_sizes: tuple[int, ...] = ()  # whole, where the checkpoint has shown them
