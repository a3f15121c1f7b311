"""Torch twins of `sort.py` and `fused.py`, with the same signatures."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from moelora_kernels.activation import activate_torch
from moelora_kernels.layer import BaseWeights, LoraLayer, Routing
from moelora_kernels.staged_torch import adapted_runs, pair_slots, sum_rows
from moelora_kernels.table import Target, read_factors
from moelora_kernels.tiles import GemmTile, ShrinkTile

__all__ = ["down_rows", "gate_up_rows", "shrink_rows", "sort_pairs", "sum_rows"]


@dataclass(frozen=True)
class SortedPairs:
    """Only the routed pairs, and no tiles."""

    pairs: torch.Tensor
    slots: torch.Tensor
    experts: torch.Tensor

    def runs(self, layer: LoraLayer) -> Iterator[tuple[int, int, torch.Tensor]]:
        return adapted_runs(layer, self.experts, self.slots)


def sort_pairs(layer: LoraLayer, routing: Routing, tile_rows: int, scan: int) -> SortedPairs:
    experts, slots = routing.experts.flatten(), pair_slots(routing)
    slots = slots.where((slots >= 0) & (slots < layer.slots), layer.slots)
    pairs = (experts * (layer.slots + 1) + slots).argsort(stable=True)
    pairs = pairs[experts[pairs] >= 0]
    return SortedPairs(pairs, slots[pairs], experts[pairs])


def _targets(down: bool) -> tuple[Target, ...]:
    return (Target.DOWN,) if down else (Target.GATE, Target.UP)


def shrink_rows(
    layer: LoraLayer, order: SortedPairs, x: torch.Tensor, tile: ShrinkTile, *, down: bool
) -> torch.Tensor:
    max_rank = layer.max_down_rank if down else layer.max_gate_up_rank
    shrunk = x.new_zeros((len(order.pairs), len(_targets(down)), max_rank), dtype=torch.float32)
    for slot, expert, rows in order.runs(layer):
        inputs = x[rows if down else order.pairs[rows] // layer.shape.top_k].float()
        for part, target in enumerate(_targets(down)):
            a, _, scale = read_factors(layer, slot, expert, target)
            shrunk[rows, part, : len(a)] = scale * inputs @ a.T
    return shrunk


def _base_gemm(
    order: SortedPairs, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    out = x.new_empty((len(order.pairs), weights.shape[1]), dtype=torch.float32)
    for expert in order.experts.unique().tolist():
        rows = (order.experts == expert).nonzero()[:, 0]
        shift = None if bias is None else bias[expert].float()
        out[rows] = F.linear(x[rows].float(), weights[expert].float(), shift)
    return out


def _add_deltas(
    layer: LoraLayer, order: SortedPairs, shrunk: torch.Tensor, out: torch.Tensor, *, down: bool
) -> None:
    for slot, expert, rows in order.runs(layer):
        for part, target in enumerate(_targets(down)):
            _, b, _ = read_factors(layer, slot, expert, target)
            out[part, rows] += shrunk[rows, part, : len(b)] @ b


def gate_up_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: GemmTile,
) -> None:
    activation = layer.shape.activation
    gate_up = _base_gemm(
        order, x[order.pairs // layer.shape.top_k], base.gate_up, base.gate_up_bias
    )
    parts = torch.stack(activation.split(gate_up, 1))
    _add_deltas(layer, order, shrunk, parts, down=False)
    hidden[: len(order.pairs)] = activate_torch(parts[0], parts[1], activation)


def down_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    routing: Routing,
    hidden: torch.Tensor,
    shrunk: torch.Tensor,
    rows: torch.Tensor,
    tile: GemmTile,
) -> None:
    out = _base_gemm(order, hidden, base.down, base.down_bias)
    _add_deltas(layer, order, shrunk, out[None], down=True)
    if not layer.shape.weight_on_input:
        out *= routing.weights.view(-1, 1)[order.pairs]
    rows[order.pairs] = out.to(rows.dtype)
