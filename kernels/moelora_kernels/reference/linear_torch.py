"""Torch twins of `linear/kernels.py`, with the same signatures."""

import itertools
from collections.abc import Iterator

import torch

from moelora_kernels.launch.tiles import LinearPlan
from moelora_kernels.linear.layer import LinearLora, TokenGroups
from moelora_kernels.table import entry_factors


def _runs(
    layer: LinearLora, groups: TokenGroups, count: int
) -> Iterator[tuple[torch.Tensor, int, torch.Tensor, torch.Tensor, float]]:
    """Tokens, slice, A, B and scale, for each slot's share of the first `count` tokens."""
    for slot, (first, end) in enumerate(itertools.pairwise(groups.bounds.tolist())):
        tokens = groups.tokens[first:end].long()
        entries = layer.table[slot].flatten(0, 1)
        for part, outputs in enumerate(layer.shape.outputs if end > first else ()):
            factors = entry_factors(layer.arena, entries[part], layer.shape.inputs, outputs)
            yield tokens[tokens < count], part, *factors


def shrink_tokens(
    layer: LinearLora, groups: TokenGroups, x: torch.Tensor, shrunk: torch.Tensor, plan: LinearPlan
) -> None:
    shrunk.zero_()
    for tokens, part, a, _, scale in _runs(layer, groups, len(x)):
        shrunk[tokens, 0, part, : len(a)] = scale * x[tokens].float() @ a.T


def expand_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    plan: LinearPlan,
) -> None:
    slices = out.split(layer.shape.outputs, 1)
    for tokens, part, _, b, _ in _runs(layer, groups, len(out)):
        delta = shrunk[tokens, :, part, : len(b)].sum(1) @ b
        slices[part][tokens] = (slices[part][tokens] + delta).to(out.dtype)
