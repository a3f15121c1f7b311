"""The staged path for large batches: expands on tensor cores, over the host's own rows."""

import torch
import triton
import triton.language as tl

from moelora_kernels.activation import activate, activation_arguments
from moelora_kernels.expand import add_step, load_step
from moelora_kernels.layer import LoraLayer, Routing
from moelora_kernels.sort import DOWN_UNITS, GATE_UP_UNITS, SortedPairs, load_tile
from moelora_kernels.table import load_rows, table_arguments
from moelora_kernels.tiles import RowTile


@triton.jit
def _expand_rows(
    host_rows: tl.tensor,
    router_weights: tl.tensor,
    shrunk: tl.tensor,
    out: tl.tensor,
    row_pairs: tl.tensor,
    row_slots: tl.tensor,
    tiles: tl.tensor,
    units: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_DOWN: tl.constexpr,
    N: tl.constexpr,
    MAX_RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    HAS_GATE: tl.constexpr = GATED and not IS_DOWN
    BLOCKS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tl.program_id(0) // BLOCKS, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    if (first_row >= end_row) | ((first_unit >= end_unit) & IS_DOWN):
        return
    first_column = tl.program_id(0) % BLOCKS * COLUMNS
    n, row = first_column + tl.arange(0, COLUMNS), first_row + tl.arange(0, ROWS)
    live = row < end_row
    pair = tl.load(row_pairs + row, live, 0).to(tl.int64)
    row_slot = tl.load(row_slots + row, live, -2)
    if not HAS_GATE:
        base = load_rows(host_rows, pair * N, live, n, N)
        base_gate = base
    elif INTERLEAVED:
        both = 2 * first_column + tl.arange(0, 2 * COLUMNS)
        mixed = load_rows(host_rows, pair * (2 * N), live, both, 2 * N)
        base_gate, base = mixed.reshape(ROWS, COLUMNS, 2).split()
    else:
        base_gate = load_rows(host_rows, pair * (2 * N), live, n, N)
        base = load_rows(host_rows, pair * (2 * N) + N, live, n, N)

    gate, total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for unit in tl.range(first_unit, end_unit, UNITS, num_stages=1):
        step = load_step(
            arena, table, units, unit, end_unit, expert, n,
            SLOT_STRIDE, ALIGN, N, IS_DOWN, HAS_GATE, UNITS,
        )  # fmt: skip
        gate, total = add_step(gate, total, step, shrunk, row, row_slot, MAX_RANK, HAS_GATE)
    if router_weights is not None:
        total *= tl.load(router_weights + pair)[:, None]
    total += base
    if not IS_DOWN:
        total = activate(gate + base_gate, total, FUNCTION, GATED, LIMIT, ALPHA, BETA)
    tl.store(out + pair[:, None] * N + n[None, :], total, live[:, None] & (n < N)[None, :])


def _launch(
    layer: LoraLayer,
    order: SortedPairs,
    host_rows: torch.Tensor,
    router_weights: torch.Tensor | None,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    tile: RowTile,
    *,
    down: bool,
) -> None:
    shape = layer.shape
    columns = shape.hidden if down else shape.width
    _expand_rows[(len(order.tiles) * triton.cdiv(columns, tile.columns),)](
        host_rows,
        router_weights,
        shrunk,
        out,
        order.pairs,
        order.slots,
        order.tiles,
        order.units,
        **table_arguments(layer),
        **activation_arguments(shape.activation),
        IS_DOWN=down,
        N=columns,
        MAX_RANK=shrunk.shape[2],
        INTERLEAVED=shape.activation.interleaved,
        ROWS=order.tile_rows,
        COLUMNS=tile.columns,
        UNITS=tile.units,
        num_warps=tile.warps,
    )


def activate_rows(
    layer: LoraLayer,
    order: SortedPairs,
    gate_up: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: RowTile,
) -> None:
    """hidden[pair] = activation(gate_up[pair] + B shrunk[row]), for the routed pairs."""
    _launch(layer, order, gate_up, None, shrunk, hidden, tile, down=False)


def add_down_rows(
    layer: LoraLayer,
    order: SortedPairs,
    routing: Routing,
    shrunk: torch.Tensor,
    rows: torch.Tensor,
    tile: RowTile,
) -> None:
    """rows[pair] += weight B shrunk[row]."""
    router = None if layer.shape.weight_on_input else routing.weights
    _launch(layer, order, rows, router, shrunk, rows, tile, down=True)
