"""What the pool and the packer need to know of this rank's share of one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from moelora_plugin.adapters.canonical import CanonicalAdapter, Classifier, LinearFactors
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.matrix_store import Buffer


@dataclass(frozen=True)
class Weights:
    """A whole adapter, by the names of the running model."""

    experts: CanonicalAdapter = field(default_factory=dict)
    linears: Mapping[str, LinearFactors] = field(default_factory=dict)
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)


class Job(Protocol):
    """Stores some factors, and enters them in the table. Jobs run side by side."""

    def most_elements(self, alignment: int) -> int: ...

    def run(self, buffer: Buffer) -> None: ...


class Shard(Protocol):
    @property
    def table_rows(self) -> int: ...

    @property
    def alignment(self) -> int:
        """What the offset of each of its matrices must be a multiple of, in elements."""

    def largest(self, limits: RankLimits, linear_rank: int, alignment: int) -> int:
        """The most elements that an adapter within these ranks takes for the layer."""

    def jobs(
        self, name: str, weights: Weights, table: np.ndarray, dtype: torch.dtype
    ) -> Sequence[Job]:
        """For the layer `name`, whose part of the table is `table`."""


# By the layer's name, in the order of the pool's table.
Shards = Mapping[str, Shard]
