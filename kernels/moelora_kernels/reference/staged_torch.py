"""Torch twins of `staged/by_pair.py`, with the same signatures."""

from collections.abc import Iterator

import torch

from moelora_kernels.launch.tiles import PairTile
from moelora_kernels.moe.activation import activate_torch
from moelora_kernels.moe.layer import LoraLayer, Routing
from moelora_kernels.table import Target, read_factors


def adapted_runs(
    layer: LoraLayer, experts: torch.Tensor, slots: torch.Tensor
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """(slot, expert, indices) for each group of rows that share an adapter and an expert."""
    adapted = (experts >= 0) & (slots >= 0) & (slots < layer.slots)
    keys = torch.where(adapted, experts * layer.slots + slots, -1)
    for key in keys[adapted].unique().tolist():
        yield key % layer.slots, key // layer.slots, (keys == key).nonzero()[:, 0]


def pair_slots(routing: Routing) -> torch.Tensor:
    return routing.slots[: routing.tokens].repeat_interleave(routing.experts.shape[1])


def _runs(layer: LoraLayer, routing: Routing) -> Iterator[tuple[int, int, torch.Tensor]]:
    return adapted_runs(layer, routing.experts.flatten(), pair_slots(routing))


def shrink_pairs(
    layer: LoraLayer, routing: Routing, x: torch.Tensor, shrunk: torch.Tensor, tile: PairTile
) -> None:
    for slot, expert, pairs in _runs(layer, routing):
        inputs = x[pairs // layer.shape.top_k].float()
        for target in (Target.GATE, Target.UP):
            a, _, scale = read_factors(layer, slot, expert, target)
            shrunk[pairs, target, : len(a)] = scale * inputs @ a.T


def activate_pairs(
    layer: LoraLayer,
    routing: Routing,
    gate_up: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: PairTile,
) -> torch.Tensor:
    shape = layer.shape
    runs = list(_runs(layer, routing))
    inputs = torch.stack(shape.activation.split(gate_up.flatten(0, -2), 1)).float()
    for slot, expert, pairs in runs:
        for target in (Target.GATE, Target.UP):
            _, b, _ = read_factors(layer, slot, expert, target)
            inputs[target, pairs] += shrunk[pairs, target, : len(b)] @ b
    activated = activate_torch(inputs[Target.GATE], inputs[Target.UP], shape.activation)
    hidden.copy_(activated)
    if not shape.weight_on_input:
        activated *= routing.weights.view(-1, 1)
    partials = shrunk.new_zeros((routing.pairs, 1, layer.max_down_rank))
    for slot, expert, pairs in runs:
        a, _, scale = read_factors(layer, slot, expert, Target.DOWN)
        partials[pairs, 0, : len(a)] = scale * activated[pairs] @ a.T
    return partials


def total_pairs(
    layer: LoraLayer,
    routing: Routing,
    rows: torch.Tensor,
    partials: torch.Tensor,
    out: torch.Tensor,
    tile: PairTile,
) -> None:
    totals = rows.flatten(0, -2).to(torch.float32, copy=True)
    if layer.shape.unweighted_rows:
        totals *= routing.weights.view(-1, 1)
    for slot, expert, pairs in _runs(layer, routing):
        _, b, _ = read_factors(layer, slot, expert, Target.DOWN)
        totals[pairs] += partials[pairs, :, : len(b)].sum(1) @ b
    sum_rows(routing, totals, None, None, out)


def scale_pairs(layer: LoraLayer, routing: Routing, rows: torch.Tensor, down: bool) -> None:
    scale_runs(layer, _runs(layer, routing), rows.view(routing.pairs, -1), down=down)


def scale_runs(
    layer: LoraLayer,
    runs: Iterator[tuple[int, int, torch.Tensor]],
    rows: torch.Tensor,
    *,
    down: bool,
) -> None:
    if not layer.has_gains:
        return
    parts = {Target.DOWN: rows}
    if not down:
        parts = dict(zip(Target, layer.shape.activation.split(rows, 1), strict=False))
    for slot, expert, pairs in runs:
        for target, part in parts.items():
            _, b_at, rank, scale = layer.table[slot, expert, target].tolist()
            if scale >> 32:
                gain = layer.arena[b_at + rank * part.shape[1] :][: part.shape[1]].float()
                part[pairs] = (part[pairs] * (1 + gain)).to(part.dtype)


def sum_rows(
    routing: Routing,
    rows: torch.Tensor,
    weights: torch.Tensor | None,
    pair_rows: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if pair_rows is not None:
        rows = rows[pair_rows]
    by_token = rows.view(*routing.experts.shape, out.shape[1]).float()
    if weights is not None:
        by_token = by_token * weights[..., None]
    out.copy_(by_token.where(routing.experts[..., None] >= 0, 0).sum(1))
