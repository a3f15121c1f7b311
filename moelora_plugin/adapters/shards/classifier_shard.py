"""A classifier head in the pool: one matrix, with a row for each label.

Its entry has the number of labels in place of a rank, and in place of a scale, how it is used.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from moelora_kernels.linear.layer import WITH_BASE, WITHOUT_BASE
from moelora_plugin.adapters.canonical import Classifier, LinearFactors
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.interface import Job, Weights
from moelora_plugin.adapters.shards.matrix_store import Buffer, aligned
from moelora_plugin.adapters.values import converted, scaled_pair
from moelora_plugin.errors import AdapterError

BIAS_COLUMNS = 2  # after the weights: the rounded bias and the rest, as hosts keep it in float32
_AGAIN = "Save the adapter again with PEFT."


def _whole(heads: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """The weight and the bias, in float32."""
    if not heads:
        return {}
    name, *others = {key.partition(".")[0] for key in heads}
    own = {key.partition(".")[2]: converted(key, one, torch.float32) for key, one in heads.items()}
    weight = own.get("weight", torch.empty(0))
    bias = own.get("bias", weight.new_zeros(weight.shape[:1]))
    if others or weight.ndim != 2 or not weight.numel() or bias.shape != weight.shape[:1]:
        shapes = {key: tuple(heads[key].shape) for key in sorted(heads)}
        raise AdapterError(
            f"The adapter has {shapes}, where one classifier head with its weight is expected, "
            f"and at most a bias for each label. {_AGAIN}"
        )
    return {name: (weight, bias)}


def fold_classifiers(
    heads: Mapping[str, torch.Tensor], factors: Mapping[str, LinearFactors], dtype: torch.dtype
) -> dict[str, Classifier]:
    """From an adapter's whole heads, and its factors for heads, which have few outputs."""
    whole, found = _whole(heads), {}
    for name in whole.keys() | factors.keys():
        if name in factors:
            a, b = scaled_pair(factors[name], torch.float32)
            weight, bias = whole.get(name) or (a.new_zeros(len(b), a.shape[1]), a.new_zeros(len(b)))
            if weight.shape != (len(b), a.shape[1]):
                raise AdapterError(f"The factors of {name!r} do not fit its weight. {_AGAIN}")
            weight = weight + b @ a
        else:
            weight, bias = whole[name]
        rounded = converted(f"{name}.bias", bias, dtype).float()
        rows = torch.column_stack([weight, rounded, bias - rounded])
        found[name] = Classifier(converted(name, rows, dtype), name in whole)
    return found


@dataclass(frozen=True)
class ClassifierShard:
    """Every rank holds all of it."""

    inputs: int
    labels: int  # the most that any head has, the base's included
    table_rows = alignment = 1

    def largest(self, limits: RankLimits, linear_rank: int, alignment: int) -> int:
        return aligned(self.labels * (self.inputs + BIAS_COLUMNS), alignment)

    def jobs(
        self, name: str, weights: Weights, table: np.ndarray, dtype: torch.dtype
    ) -> Sequence[Job]:
        head = weights.classifiers.get(name)
        return [_ClassifierJob(head, table[0, 0])] if head else []


@dataclass(frozen=True)
class _ClassifierJob:
    head: Classifier
    entry: np.ndarray

    def most_elements(self, alignment: int) -> int:
        return aligned(self.head.rows.numel(), alignment)

    def run(self, buffer: Buffer) -> None:
        labels, length = self.head.rows.shape
        (offset,) = buffer.new_store(length).add(self.head.rows[None])
        self.entry[:] = offset, offset, labels, WITHOUT_BASE if self.head.is_whole else WITH_BASE
