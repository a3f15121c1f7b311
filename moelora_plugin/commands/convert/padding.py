"""One projection's factors for every expert of a layer, at one rank."""

import functools
from dataclasses import dataclass

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors


@dataclass(frozen=True)
class Padded:
    a: torch.Tensor  # [experts, rank, in]
    b: torch.Tensor  # [experts, out, rank]
    scales: list[float]


def padded(layer: list[Factors], target: Target, geometry: ExpertGeometry) -> Padded | None:
    """Zeros fill lower ranks and absent experts. None if no expert has `target`."""
    if not (found := [factors for factors in layer if factors.target is target]):
        return None
    dtype = functools.reduce(torch.promote_types, (s.dtype for f in found for s in f.pair(0)))
    rank, (inputs, outputs) = max(factors.rank for factors in found), geometry.sizes(target)
    a = torch.zeros(geometry.experts, rank, inputs, dtype=dtype)
    b = torch.zeros(geometry.experts, outputs, rank, dtype=dtype)
    scales = [found[0].scale] * geometry.experts
    for factors in found:
        for index, expert in enumerate(factors.experts):
            a[expert, : factors.rank], b[expert, :, : factors.rank] = factors.pair(index)
            scales[expert] = factors.scale
    return Padded(a, b, scales)


def unchanged(like: Padded, target: Target, geometry: ExpertGeometry) -> Padded:
    """Zeros for `target`, with the rank, dtype and scales of another projection."""
    (experts, rank, _), (inputs, outputs) = like.a.shape, geometry.sizes(target)
    a, b = like.a.new_zeros(experts, rank, inputs), like.b.new_zeros(experts, outputs, rank)
    return Padded(a, b, like.scales)
