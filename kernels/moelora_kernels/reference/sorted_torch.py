"""Torch twins of the kernels on sorted rows, with the same signatures."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from moelora_kernels.launch.tiles import GemmTile, RowTile, ShrinkTile
from moelora_kernels.moe.activation import activate_torch
from moelora_kernels.moe.fp8 import LARGEST
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows, LayerShape, LoraLayer, Routing
from moelora_kernels.reference.staged_torch import adapted_runs, pair_slots, scale_runs
from moelora_kernels.table import Target, read_factors


@dataclass(frozen=True)
class SortedPairs:
    """Only the routed pairs, and no tiles."""

    pairs: torch.Tensor
    slots: torch.Tensor
    experts: torch.Tensor
    bounds: torch.Tensor

    def runs(self, layer: LoraLayer) -> Iterator[tuple[int, int, torch.Tensor]]:
        return adapted_runs(layer, self.experts, self.slots)


def sort_pairs(layer: LoraLayer, routing: Routing, tile_rows: int, scan: int) -> SortedPairs:
    experts, slots = routing.experts.flatten(), pair_slots(routing)
    slots = slots.where((slots >= 0) & (slots < layer.slots), layer.slots)
    pairs = (experts * (layer.slots + 1) + slots).argsort(stable=True)
    pairs = pairs[experts[pairs] >= 0]
    numbers = torch.arange(layer.shape.experts + 1, dtype=experts.dtype, device=experts.device)
    bounds = torch.searchsorted(experts[pairs], numbers, out_int32=True)
    return SortedPairs(pairs, slots[pairs], experts[pairs], bounds)


def gather_rows(
    shape: LayerShape, order: SortedPairs, x: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    rows = torch.arange(len(order.pairs), device=x.device)
    out[rows] = x[order.pairs // shape.top_k]
    return rows.new_zeros(len(out)).index_copy_(0, order.pairs, rows)


def _targets(down: bool) -> tuple[Target, ...]:
    return (Target.DOWN,) if down else (Target.GATE, Target.UP)


def shrink_rows(
    layer: LoraLayer,
    order: SortedPairs,
    x: torch.Tensor,
    tile: ShrinkTile,
    *,
    down: bool,
    is_sorted: bool = False,
) -> torch.Tensor:
    max_rank = layer.max_down_rank if down else layer.max_gate_up_rank
    shrunk = x.new_zeros((len(order.pairs), len(_targets(down)), max_rank), dtype=torch.float32)
    for slot, expert, rows in order.runs(layer):
        inputs = x[
            rows if is_sorted else order.pairs[rows] // (1 if down else layer.shape.top_k)
        ].float()
        for part, target in enumerate(_targets(down)):
            a, _, scale = read_factors(layer, slot, expert, target)
            shrunk[rows, part, : len(a)] = scale * inputs @ a.T
    return shrunk


def quantise_rows(rows: torch.Tensor, columns: int) -> Fp8Rows:
    groups = rows.float().split(columns, 1)
    scales = torch.stack([group.abs().amax(1).clamp(min=1e-20) / LARGEST for group in groups], 1)
    values = torch.cat([group / scales[:, [at]] for at, group in enumerate(groups)], 1)
    return Fp8Rows(values.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scales)


def _scaled(values: torch.Tensor, scales: torch.Tensor, span: tuple[int, int]) -> torch.Tensor:
    rows, columns = (
        (torch.arange(size, device=scales.device) // step).clamp(max=count - 1)
        for size, step, count in zip(values.shape, span, scales.shape, strict=True)
    )
    return values.float() * scales[rows[:, None], columns]


def expert_weight(base: BaseWeights, expert: int, *, down: bool) -> torch.Tensor:
    """In float32, with its scales applied."""
    weights = base.down if down else base.gate_up
    if base.scales is None:
        return weights[expert].float()
    scales = base.scales.down if down else base.scales.gate_up
    return _scaled(weights[expert], scales[expert % len(scales)], base.scales.span(scales, weights))


def _base_gemm(
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor | Fp8Rows,
    sources: torch.Tensor,
    *,
    down: bool,
) -> torch.Tensor:
    weights, bias = (base.down, base.down_bias) if down else (base.gate_up, base.gate_up_bias)
    if base.scales is not None:
        assert isinstance(x, Fp8Rows)
        scales = base.scales.down if down else base.scales.gate_up
        span = base.scales.span(scales, weights)
        x = _scaled(x.values, x.scales, (1, span[1]))
    assert isinstance(x, torch.Tensor)
    out = x.new_empty((len(order.pairs), weights.shape[1]), dtype=torch.float32)
    for expert in order.experts.unique().tolist():
        rows = (order.experts == expert).nonzero()[:, 0]
        weight = expert_weight(base, expert, down=down)
        shift = None if bias is None else bias[expert].float()
        out[rows] = F.linear(x[sources[rows]].float(), weight, shift)
    return out


def _add_deltas(
    layer: LoraLayer, order: SortedPairs, shrunk: torch.Tensor, out: torch.Tensor, *, down: bool
) -> None:
    for slot, expert, rows in order.runs(layer):
        for part, target in enumerate(_targets(down)):
            _, b, _ = read_factors(layer, slot, expert, target)
            out[part, rows] += shrunk[rows, part, : len(b)] @ b


def _activated(
    layer: LoraLayer, order: SortedPairs, gate_up: torch.Tensor, shrunk: torch.Tensor
) -> torch.Tensor:
    parts = torch.stack(layer.shape.activation.split(gate_up, 1))
    _add_deltas(layer, order, shrunk, parts, down=False)
    return activate_torch(parts[0], parts[1], layer.shape.activation)


def _weighted_down(
    layer: LoraLayer, order: SortedPairs, routing: Routing, shrunk: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    _add_deltas(layer, order, shrunk, out[None], down=True)
    if layer.shape.weight_on_input or layer.shape.unweighted_rows:
        return out
    return out * routing.weights.view(-1, 1)[order.pairs]


def gate_up_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor | Fp8Rows,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: GemmTile,
) -> None:
    gate_up = _base_gemm(base, order, x, order.pairs // layer.shape.top_k, down=False)
    scale_runs(layer, order.runs(layer), gate_up, down=False)
    hidden[: len(order.pairs)] = _activated(layer, order, gate_up, shrunk)


def down_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    routing: Routing,
    hidden: torch.Tensor | Fp8Rows,
    shrunk: torch.Tensor,
    rows: torch.Tensor,
    tile: GemmTile,
) -> None:
    every_row = torch.arange(len(order.pairs), device=rows.device)
    out = _base_gemm(base, order, hidden, every_row, down=True)
    scale_runs(layer, order.runs(layer), out, down=True)
    rows[order.pairs] = _weighted_down(layer, order, routing, shrunk, out).to(rows.dtype)


def activate_rows(
    layer: LoraLayer,
    order: SortedPairs,
    gate_up: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: RowTile,
) -> None:
    routed = gate_up.flatten(0, -2)[order.pairs].float()
    hidden[order.pairs] = _activated(layer, order, routed, shrunk).to(hidden.dtype)


def add_down_rows(
    layer: LoraLayer,
    order: SortedPairs,
    routing: Routing,
    shrunk: torch.Tensor,
    rows: torch.Tensor,
    tile: RowTile,
) -> None:
    rows, zeros = rows.flatten(0, -2), shrunk.new_zeros((len(order.pairs), layer.shape.hidden))
    deltas = _weighted_down(layer, order, routing, shrunk, zeros)
    rows[order.pairs] = (rows[order.pairs] + deltas).to(rows.dtype)
