"""The staged path for large batches: expands on tensor cores, over the host's own rows."""

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous, chain_arguments
from moelora_kernels.launch.tiles import RowTile
from moelora_kernels.moe.activation import activate, activation_arguments
from moelora_kernels.moe.expand import add_products, find_step, load_bs, load_shrunk
from moelora_kernels.moe.layer import LoraLayer, Routing
from moelora_kernels.moe.sort import DOWN_UNITS, GATE_UP_UNITS, SortedPairs, load_tile
from moelora_kernels.table import load_rows, table_arguments


@triton.jit
def _load_host_rows(
    host_rows: tl.tensor,
    pair: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    n = start + tl.arange(0, BLOCK_N)
    if not HAS_GATE:
        up = load_rows(host_rows, pair * N, live, n, N)
        gate = up
    elif INTERLEAVED:
        both = 2 * start + tl.arange(0, 2 * BLOCK_N)
        mixed = load_rows(host_rows, pair * (2 * N), live, both, 2 * N)
        gate, up = mixed.reshape(pair.shape[0], BLOCK_N, 2).split()
    else:
        gate = load_rows(host_rows, pair * (2 * N), live, n, N)
        up = load_rows(host_rows, pair * (2 * N) + N, live, n, N)
    return gate, up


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNITS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Adds B shrunk to the host's rows [pairs, columns], and activates those of gate and up.

    Grid: tiles x SPANS of columns.
    """
    await_previous(CHAINED)
    HAS_GATE: tl.constexpr = GATED and not IS_DOWN
    SPAN: tl.constexpr = STEPS * BLOCK_N
    SPANS: tl.constexpr = (N + SPAN - 1) // SPAN
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tl.program_id(0) // SPANS, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    if (first_row >= end_row) | ((first_unit >= end_unit) & IS_DOWN):
        return
    first_column, row = tl.program_id(0) % SPANS * SPAN, first_row + tl.arange(0, BLOCK_M)
    live = row < end_row
    pair = tl.load(row_pairs + row, live, 0).to(tl.int64)
    row_slot = tl.load(row_slots + row, live, -2)
    weight = 1.0 if router_weights is None else tl.load(router_weights + pair)[:, None]
    step = find_step(
        table, units, first_unit, end_unit, expert, SLOT_STRIDE, ALIGN, N, IS_DOWN, HAS_GATE, UNITS
    )
    ss = load_shrunk(shrunk, step, row, row_slot, MAX_RANK, HAS_GATE)

    # Two bodies: Triton pipelines only a loop with none inside, and most tiles need one step.
    for has_more in tl.static_range(2):
        if (end_unit - first_unit > UNITS) == (has_more == 1):
            end = tl.minimum(first_column + SPAN, N)
            for start in tl.range(first_column, end, BLOCK_N, num_stages=1 if has_more else STAGES):
                n = start + tl.arange(0, BLOCK_N)
                base_gate, base = _load_host_rows(
                    host_rows, pair, live, start, N, BLOCK_N, HAS_GATE, INTERLEAVED
                )
                zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                bs = load_bs(arena, step, n, N, HAS_GATE)
                gate, total = add_products(zeros, zeros, ss, bs, HAS_GATE)
                if has_more:
                    for unit in tl.range(first_unit + UNITS, end_unit, UNITS, num_stages=1):
                        later = find_step(
                            table, units, unit, end_unit, expert,
                            SLOT_STRIDE, ALIGN, N, IS_DOWN, HAS_GATE, UNITS,
                        )  # fmt: skip
                        later_ss = load_shrunk(shrunk, later, row, row_slot, MAX_RANK, HAS_GATE)
                        later_bs = load_bs(arena, later, n, N, HAS_GATE)
                        gate, total = add_products(gate, total, later_ss, later_bs, HAS_GATE)
                total = total * weight + base
                if not IS_DOWN:
                    total = activate(gate + base_gate, total, FUNCTION, GATED, LIMIT, ALPHA, BETA)
                inside = live[:, None] & (n < N)[None, :]
                tl.store(out + pair[:, None] * N + n[None, :], total, inside)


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
    _expand_rows[(len(order.tiles) * triton.cdiv(columns, tile.steps * tile.columns),)](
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
        BLOCK_M=order.tile_rows,
        BLOCK_N=tile.columns,
        UNITS=tile.units,
        STEPS=tile.steps,
        STAGES=tile.stages,
        **chain_arguments(),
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
    """rows[pair] += B shrunk[row], weighted as the rows are."""
    shape = layer.shape
    router = None if shape.weight_on_input or shape.unweighted_rows else routing.weights
    _launch(layer, order, rows, router, shrunk, rows, tile, down=True)
