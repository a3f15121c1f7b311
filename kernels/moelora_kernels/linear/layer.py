"""What the kernels know about one linear layer and one batch.

A layer's output is cut into *slices*, such as q, k and v. For token t with adapter slot s:

    out[t, slice] += scale B[s, slice] A[s, slice] x[t]
"""

import itertools
import math
from dataclasses import dataclass

import torch

from moelora_kernels.table import Target


@dataclass(frozen=True)
class LinearShape:
    """The columns of the input and the output that this rank's factors span."""

    inputs: int
    outputs: tuple[int, ...]  # of each slice, side by side
    dtype: torch.dtype

    @property
    def starts(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.outputs[:-1], initial=0))

    @property
    def alignment(self) -> int:
        """What every factor's offset, and every row of it, is a multiple of, in elements."""
        return math.gcd(8, self.inputs, *self.outputs)

    @property
    def table_rows(self) -> int:
        """The slices fill the table's targets in order, in as many rows as that takes."""
        return -(-len(self.outputs) // len(Target))


@dataclass(frozen=True)
class LinearLora:
    """A layer with its window on the adapter pool. `table.py` describes `arena` and `table`."""

    shape: LinearShape
    arena: torch.Tensor
    table: torch.Tensor
    max_rank: int

    @property
    def slots(self) -> int:
        return self.table.shape[0]


@dataclass(frozen=True)
class TokenGroups:
    """The tokens of slot s are `tokens[bounds[s] : bounds[s + 1]]`. Base tokens are in none."""

    tokens: torch.Tensor  # int32
    bounds: torch.Tensor  # int32 [slots + 1]
