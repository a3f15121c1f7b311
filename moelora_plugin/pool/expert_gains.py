"""DoRA on experts: each row's gain, from the base weights, and B with that gain folded in.

This runs within a step, on every rank together, and again after the base weights have changed.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from moelora_kernels.moe.layer import BaseWeights, LoraLayer
from moelora_kernels.table import A_WORD, B_WORD, Target
from moelora_plugin.adapters.shards.expert_dora import ExpertDora

_CHUNK_ELEMENTS = 1 << 24  # little GPU memory is free


def _weights(
    layer: LoraLayer, base: BaseWeights, target: Target, experts: list[int]
) -> torch.Tensor:
    """A float32 copy, [experts, outputs, inputs]."""
    is_down = target is Target.DOWN
    stored = base.down if is_down else base.gate_up
    weights = torch.stack([stored[expert].float() for expert in experts])
    if base.scales is not None:
        scales = base.scales.down if is_down else base.scales.gate_up
        outputs, inputs = base.scales.span(scales, stored)
        by_row = scales[experts].repeat_interleave(outputs, 1)[:, : stored.shape[1]]
        for index, block in enumerate(weights.split(inputs, 2)):
            block *= by_row[..., index, None]
    return weights if is_down else layer.shape.activation.split(weights, 1)[target]


def fold_gains(
    layer: LoraLayer,
    base: BaseWeights,
    dora: ExpertDora,
    entries: Sequence[Sequence[int]],
    sum_over_width: Callable[[torch.Tensor], torch.Tensor],
) -> Iterator[tuple[int, torch.Tensor]]:
    """Offsets in the arena, with what goes there. `entries` are those of `dora.experts`."""
    arena, rank, is_down = layer.arena, dora.b.shape[1], dora.target is Target.DOWN
    inputs = layer.shape.width if is_down else layer.shape.hidden
    step = max(1, _CHUNK_ELEMENTS // base.gate_up[0].numel())
    for first in range(0, len(entries), step):
        own = slice(first, first + step)
        a = torch.stack([arena[one[A_WORD] :][: rank * inputs] for one in entries[own]])
        a, b = a.view(-1, rank, inputs).float(), dora.b[own].to(arena.device).float()
        weights = _weights(layer, base, dora.target, dora.experts[own])
        squares = weights.add_(b.mT @ a, alpha=dora.scale).square_().sum(2)
        lengths = (sum_over_width(squares) if is_down else squares).sqrt()
        gain = torch.where(lengths > 0, dora.magnitudes[own].to(arena.device) / lengths, 1)[:, None]
        yield entries[first][B_WORD], torch.cat([b * gain, gain - 1], 1).flatten()
