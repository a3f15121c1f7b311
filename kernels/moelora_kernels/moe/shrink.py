"""The shrink over sorted rows, for the fused path and the sorted form of the staged path."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.launch.tiles import ShrinkTile
from moelora_kernels.moe.layer import LayerShape, LoraLayer
from moelora_kernels.moe.sort import (
    DOWN_UNITS,
    GATE_UP_UNITS,
    UNIT,
    UNIT_RANKS,
    SortedPairs,
    load_tile,
    load_units,
)
from moelora_kernels.table import (
    DOWN,
    UP,
    A,
    find_entry,
    load_offset,
    load_rank,
    load_rows,
    load_scale,
    scale_ranks,
)


@triton.jit
def _shrink_rows(
    x: tl.tensor,
    shrunk: tl.tensor,
    row_pairs: tl.tensor,
    row_slots: tl.tensor,
    tiles: tl.tensor,
    units: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_DOWN: tl.constexpr,
    TARGETS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [tokens or pairs, K] to shrunk [pairs, TARGETS, MAX_RANK], in sorted order.

    Grid: tiles x PROGRAMS, which share out the units of a tile, and then its rows.
    """
    await_previous(CHAINED)
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tl.program_id(0) // PROGRAMS, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    if first_row >= end_row:
        return
    k, lane = tl.arange(0, BLOCK_K), tl.arange(0, UNITS * TARGETS * UNIT)
    part = lane // UNIT % TARGETS
    target = (DOWN if IS_DOWN else UP + 1 - TARGETS) + part
    program, by_unit, shares = tl.program_id(0) % PROGRAMS, PROGRAMS, 1
    if BLOCK_M < TILE_ROWS:
        by_unit = tl.minimum(tl.maximum(tl.cdiv(end_unit - first_unit, UNITS), 1), PROGRAMS)
        shares = PROGRAMS // by_unit
        if program >= by_unit * shares:
            return
    for unit in range(first_unit + program % by_unit * UNITS, end_unit, by_unit * UNITS):
        slot, first_rank = load_units(units, unit + lane // (TARGETS * UNIT), end_unit)
        r = first_rank + lane % UNIT
        entry = find_entry(table, slot, expert, target, SLOT_STRIDE)
        a_rows = load_offset(entry, slot >= 0, A, ALIGN) + r * K
        live = r < load_rank(entry, slot >= 0)
        scale = scale_ranks(load_scale(entry, slot >= 0), arena, entry, r, live, shrunk)

        begin, end = first_row, end_row
        if BLOCK_M < TILE_ROWS:  # visit only the rows of these units' slots
            first_slot, _ = load_units(units, unit, end_unit)
            last_slot, _ = load_units(units, tl.minimum(unit + UNITS, end_unit) - 1, end_unit)
            every_row = first_row + tl.arange(0, TILE_ROWS)
            every_slot = tl.load(row_slots + every_row, every_row < end_row, 1 << 30)
            begin = first_row + tl.sum((every_slot < first_slot).to(tl.int32))
            end = first_row + tl.sum((every_slot <= last_slot).to(tl.int32))
        for block in range(begin + program // by_unit * BLOCK_M, end, shares * BLOCK_M):
            row = block + tl.arange(0, BLOCK_M)
            row_slot = tl.load(row_slots + row, row < end, -2)
            source = row
            if PAIRS_PER_INPUT:
                source = tl.load(row_pairs + row, row < end, 0) // PAIRS_PER_INPUT
            x_rows = source.to(tl.int64) * K
            total = tl.zeros((BLOCK_M, UNITS * TARGETS * UNIT), tl.float32)
            for start in range(0, K, BLOCK_K):
                a = load_rows(arena, a_rows, live, start + k, K).to(x.dtype.element_ty)
                total = tl.dot(load_rows(x, x_rows, row < end, start + k, K), a.T, total)
            # Every row met every unit; a row keeps only its own slot's.
            at = row.to(tl.int64)[:, None] * (TARGETS * MAX_RANK) + (part * MAX_RANK + r)[None, :]
            tl.store(shrunk + at, total * scale[None, :], row_slot[:, None] == slot[None, :])


@functools.cache
def _shrink_launch(
    tile: ShrinkTile,
    shape: LayerShape,
    slot_stride: int,
    inputs: int,
    tile_rows: int,
    max_rank: int,
    down: bool,
    is_sorted: bool,
) -> Launch:
    return Launch(
        _shrink_rows,
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        IS_DOWN=down,
        TARGETS=1 if down else shape.activation.inputs,
        PAIRS_PER_INPUT=int(not is_sorted) if down else shape.top_k,
        K=inputs,
        MAX_RANK=max_rank,
        PROGRAMS=tile.programs,
        TILE_ROWS=tile_rows,
        BLOCK_M=min(tile.rows, tile_rows),
        UNITS=tile.units,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def shrink_rows(
    layer: LoraLayer,
    order: SortedPairs,
    x: torch.Tensor,
    tile: ShrinkTile,
    *,
    down: bool,
    is_sorted: bool = False,
) -> torch.Tensor:
    """shrunk[row, target] = scale A x, padded with zeros to whole units.

    For gate and up, `x` has a row for each token; for down, one for each pair, in sorted order
    if `is_sorted`.
    """
    targets = 1 if down else layer.shape.activation.inputs
    max_rank = layer.max_down_rank if down else layer.max_gate_up_rank
    max_rank = cdiv(max_rank, UNIT_RANKS) * UNIT_RANKS
    shrunk = x.new_empty((order.pairs.shape[0], targets, max_rank))
    sizes = layer.table.stride(0), x.shape[1], order.tile_rows, max_rank
    _shrink_launch(tile, layer.shape, *sizes, down, is_sorted)(
        order.tiles.shape[0] * tile.programs,
        *(x, shrunk, order.pairs, order.slots, order.tiles, order.units, layer.arena, layer.table),
    )
    return shrunk
