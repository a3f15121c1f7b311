"""What this rank holds of a MoE layer, and how its share of an adapter is packed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from moelora_kernels.moe.layer import LayerShape
from moelora_kernels.table import (
    A_WORD,
    B_WORD,
    RANK_WORD,
    SCALE_WORD,
    Target,
    scale_word,
)
from moelora_plugin.adapters.canonical import (
    ExpertGeometry,
    Factors,
    Matrices,
    stacked,
)
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.expert_dora import DoraJob, ExpertDora
from moelora_plugin.adapters.shards.int8_store import Int8Store, int8_elements
from moelora_plugin.adapters.shards.interface import Job, Weights
from moelora_plugin.adapters.shards.matrix_store import Buffer, NotFiniteError, Store, aligned
from moelora_plugin.adapters.values import check_scale, not_finite
from moelora_plugin.errors import AdapterError
from moelora_plugin.settings import EXPERT_BITS

_CHUNK_ELEMENTS = 1 << 22  # bounds each thread's temporary copy


@dataclass(frozen=True)
class ExpertShard:
    """What this rank holds of one MoE layer. The host may pad `hidden` and `width`."""

    experts: int
    hidden: int
    width: int
    gated: bool
    local_expert: Mapping[int, int]  # by the expert's number in the whole model
    columns: slice  # of the whole expert width
    is_int8: bool = False

    @classmethod
    def whole(cls, shape: LayerShape | ExpertGeometry) -> "ExpertShard":
        local = {expert: expert for expert in range(shape.experts)}
        gated, is_int8 = (
            shape.activation.gated,
            isinstance(shape, LayerShape) and shape.int8_factors,
        )
        return cls(shape.experts, shape.hidden, shape.width, gated, local, slice(None), is_int8)

    @property
    def table_rows(self) -> int:
        return self.experts

    @property
    def alignment(self) -> int:
        return math.gcd(8, self.hidden, self.width)

    def elements(self, rank: int, length: int, alignment: int) -> int:
        """Of the arena, for one matrix."""
        if self.is_int8:
            return int8_elements(rank, length, alignment)
        return aligned(rank * length, alignment)

    def largest(self, limits: RankLimits, linear_rank: int, alignment: int) -> int:
        def matrices(rank: int, *lengths: int) -> int:
            return sum(self.elements(rank, length, alignment) for length in lengths)

        gate_up = projection = matrices(limits.rank, self.hidden, self.width)
        if self.gated:
            fused = matrices(limits.fused_gate_up_rank, self.hidden, self.width, self.width)
            gate_up = max(2 * projection, fused)
        return self.experts * (gate_up + projection)

    def jobs(
        self, name: str, weights: Weights, table: np.ndarray, dtype: torch.dtype
    ) -> Sequence[Job]:
        layer = weights.experts.get(name, ())
        for factors in layer:
            check_scale(factors.name(), factors.scale, dtype)
            if self.is_int8 and factors.magnitudes is not None:
                raise AdapterError(
                    f"{factors.name()!r} has DoRA, which moelora does not hold in 8 bits. "
                    f"Start the engine without {EXPERT_BITS}."
                )
        plain = [factors for factors in layer if factors.magnitudes is None]
        jobs: list[Job] = [
            _ExpertJob(group, word, self, table)
            for down in (False, True)
            for word, some in ((A_WORD, layer), (B_WORD, plain))
            if (group := [f for f in some if (f.target is Target.DOWN) == down])
        ]
        for factors in layer:
            if factors.magnitudes is not None and (local := self.own_experts(factors)):
                is_down = factors.target is Target.DOWN
                rows, outputs = (
                    (slice(None), self.hidden) if is_down else (self.columns, self.width)
                )
                jobs.append(DoraJob(ExpertDora.of(factors, local, rows, outputs, dtype), table))
        return jobs

    def own_experts(self, factors: Factors) -> dict[int, int]:
        """This rank's number for each of its places in `factors`."""
        local = self.local_expert
        return {at: local[expert] for at, expert in enumerate(factors.experts) if expert in local}


@dataclass(frozen=True)
class _ExpertJob:
    """One side of the factors that can be copies of each other: gate and up, or down."""

    factors: list[Factors]
    word: int  # A_WORD or B_WORD
    shard: ExpertShard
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
            min(len(self.side(f)), self.shard.experts)
            * self.shard.elements(f.rank, self.length, alignment)
            for f in self.factors
        )

    def _cut(self, matrices: Matrices, indices: list[int]) -> torch.Tensor:
        """[len(indices), rank, this rank's columns]"""
        if isinstance(matrices, torch.Tensor) and indices[-1] - indices[0] == len(indices) - 1:
            values = matrices[indices[0] : indices[-1] + 1]
        else:
            values = stacked([matrices[index] for index in indices])
        values = values if self.word == A_WORD else values.transpose(1, 2)
        return values[..., self.shard.columns] if self.spans_width else values

    def _store(
        self, store: Store, factors: Factors, kept: list[int], dtype: torch.dtype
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
        length = self.length
        store: Store = Int8Store(buffer, length) if self.shard.is_int8 else buffer.new_store(length)
        stored: dict[tuple[int, ...], list[int]] = {}  # a fused gate_up has one A: read it once
        for factors in self.factors:
            if kept := list(local := self.shard.own_experts(factors)):
                identity = (id(self.side(factors)), *kept)
                if identity not in stored:
                    stored[identity] = self._store(store, factors, kept, buffer.data.dtype)
                entries = list(local.values()), factors.target
                self.table[*entries, self.word] = stored[identity]
                self.table[*entries, RANK_WORD] = factors.rank
                has_gain = factors.magnitudes is not None
                self.table[*entries, SCALE_WORD] = scale_word(factors.scale, has_gain)
