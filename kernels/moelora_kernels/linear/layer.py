"""What the kernels know about one linear layer and one batch.

A layer's output is cut into *slices*, such as q, k and v. For token t with adapter slot s:

    out[t, slice] += scale B[s, slice] A[s, slice] x[t]

The table has an entry for each slice's factors, and then one for each slice's *vectors*. That
holds the offsets of a gain and a bias, and in place of a rank, how they are used:

    out[t, slice] = (1 + gain) out[t, slice] + bias

An embedding or a head has one more, for *replaced rows* of its weight: the offsets of their sorted
int32 numbers and of the rows, their count, and 1 if they are the first rows and have no numbers.
"""

import itertools
import math
from dataclasses import dataclass

import torch

from moelora_kernels.table import Target

# How an entry's vectors are used. With the second, the layer's own output is dropped first.
WITH_BASE, WITHOUT_BASE = 1, 2
ROWS_ENTRY = 2
# The logit of a token that an adapter's head was cut off before. It stays finite when it is scaled.
NEVER = -1e4
SCALE_BLOCK = 128
WHOLE = 0, 1  # the share of a layer that gets every token of the batch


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
        """The entries fill the table's targets in order, in as many rows as that takes."""
        return -(-2 * len(self.outputs) // len(Target))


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
class LinearWeights:
    """The layer's own, for a kernel of ours to read."""

    values: torch.Tensor  # [outputs, inputs], with contiguous rows
    scales: torch.Tensor | None = None  # for FP8: float32, one for each square of SCALE_BLOCK


@dataclass(frozen=True)
class TokenGroups:
    """The tokens of slot s are `tokens[bounds[s] : bounds[s + 1]]`. Base tokens are in none."""

    tokens: torch.Tensor  # int32
    bounds: torch.Tensor  # int32 [slots + 1]
    share: tuple[int, int] = WHOLE  # the rows are the first number's, of so many equal runs
