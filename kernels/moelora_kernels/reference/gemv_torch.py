"""Torch twins of `gemv.py`, with the same signatures."""

import torch
import torch.nn.functional as F

from moelora_kernels.launch.tiles import GemvTile, PairTile
from moelora_kernels.moe.layer import BaseWeights, LoraLayer, Routing
from moelora_kernels.reference import staged_torch
from moelora_kernels.reference.sorted_torch import expert_weight

_ANY_TILE = PairTile(1, 1)


def _multiply(base: BaseWeights, routing: Routing, x: torch.Tensor, *, down: bool) -> torch.Tensor:
    """`x` has a row for each pair."""
    bias, experts = base.down_bias if down else base.gate_up_bias, routing.experts.flatten()
    outputs = (base.down if down else base.gate_up).shape[1]
    out = x.new_zeros((routing.pairs, outputs), dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        pairs, shift = experts == expert, None if bias is None else bias[expert].float()
        out[pairs] = F.linear(x[pairs].float(), expert_weight(base, expert, down=down), shift)
    return out


def gate_up_pairs(
    layer: LoraLayer, base: BaseWeights, routing: Routing, x: torch.Tensor, tile: GemvTile
) -> tuple[torch.Tensor, torch.Tensor]:
    shrunk = x.new_empty((routing.pairs, 2, layer.max_gate_up_rank), dtype=torch.float32)
    staged_torch.shrink_pairs(layer, routing, x, shrunk, _ANY_TILE)
    return _multiply(base, routing, x.repeat_interleave(layer.shape.top_k, 0), down=False), shrunk


def down_pairs(
    layer: LoraLayer,
    base: BaseWeights,
    routing: Routing,
    hidden: torch.Tensor,
    partials: torch.Tensor,
    out: torch.Tensor,
    tile: GemvTile,
) -> None:
    rows = _multiply(base, routing, hidden, down=True)
    if not layer.shape.weight_on_input:
        rows *= routing.weights.view(-1, 1)
    staged_torch.total_pairs(layer, routing, rows, partials, out, _ANY_TILE)
