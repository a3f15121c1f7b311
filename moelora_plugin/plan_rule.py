"""The plan of last resort, derived from the shapes. Its constants come from sweeps on an H100."""

from dataclasses import replace
from typing import TypeVar

import torch

from moelora_kernels.tiles import (
    FusedPlan,
    GemmTile,
    PairTile,
    Plan,
    ShrinkTile,
    StagedPlan,
    block_size,
)
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.plans import PlanQuery

_Tile = TypeVar("_Tile", ShrinkTile, GemmTile)

# From this many pairs for each expert, reading factors once for each pair costs more than a sort.
_FUSED_FROM = 4

# By the rows of a tile: shrink and GEMM for gate_up, then for down.
_FUSED_TILES = {
    16: (
        ShrinkTile(1, 8, 256, stages=3),
        GemmTile(64, 128, stages=3, units=8),
        ShrinkTile(2, 4, 256, stages=3),
        GemmTile(64, 128, stages=3),
    ),
    32: (
        ShrinkTile(1, 8, 256, stages=3),
        GemmTile(64, 128, stages=3),
        ShrinkTile(4, 2, 128, stages=3),
        GemmTile(128, 128, stages=3),
    ),
    64: (
        ShrinkTile(2, 4, 128, stages=3),
        GemmTile(64, 64, stages=3),
        ShrinkTile(4, 2, 64),
        GemmTile(128, 64, stages=3),
    ),
    128: (
        ShrinkTile(2, 2, 64),
        GemmTile(128, 64, warps=8, group=8),
        ShrinkTile(4, 2, 64),
        GemmTile(256, 64, warps=8, group=8),
    ),
}


def staged_plan(query: PlanQuery) -> StagedPlan:
    shape = query.shape
    # A few pairs wait on latency, so they load a whole rank at once. More wait on bandwidth.
    ranks = block_size(64, query.max_rank) if query.tokens * shape.top_k <= 16 else 16
    # Warps lie side by side along the columns where they can: sums across warps are slow.
    if shape.width > 4096:
        activate = PairTile(min(ranks, 32), 16384 // min(ranks, 32), warps=4)
    else:
        activate = PairTile(ranks, block_size(128, shape.width), warps=ranks // 16)
    return StagedPlan(
        shrink=PairTile(8, block_size(512, shape.hidden), warps=2),
        activate=activate,
        total=PairTile(
            ranks, block_size(64 if ranks == 16 else 32, shape.hidden), max(2, ranks // 16)
        ),
    )


def _fit_shared_memory(tile: _Tile, rows_per_step: int, query: PlanQuery) -> _Tile:
    def needed(tile: _Tile) -> int:
        return tile.stages * rows_per_step * tile.depth * query.shape.dtype.itemsize

    while needed(tile) > query.card.shared_bytes - 1024 and tile.depth > 16:
        if tile.stages > 3:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, depth=tile.depth // 2)
    return tile


def fused_plan(query: PlanQuery) -> FusedPlan:
    shape, pairs = query.shape, query.tokens * query.shape.top_k
    # Twice the mean, so that few experts need a second tile and a second read of their weights.
    rows = block_size(128, 2 * pairs // shape.experts)
    has_few_tiles = max(shape.experts, pairs // rows) < 32

    def shrink(tile: ShrinkTile, targets: int, inputs: int) -> ShrinkTile:
        if has_few_tiles:  # spread the units over more programs, each with long steps
            tile = ShrinkTile(1, 8, 512 if rows == 16 else 256, stages=3, rows=32)
        programs = tile.programs * block_size(64, query.max_rank) // 16
        tile = replace(tile, programs=programs, depth=block_size(tile.depth, inputs))
        return _fit_shared_memory(tile, min(rows, tile.rows) + 16 * tile.units * targets, query)

    def gemm(tile: GemmTile, targets: int, inputs: int, outputs: int) -> GemmTile:
        tile = replace(
            tile,
            columns=block_size(tile.columns, outputs),
            depth=block_size(tile.depth, inputs),
            tma=query.card.has_tma and shape.alignment == 8,
        )
        return _fit_shared_memory(tile, rows + tile.columns * targets, query)

    shrink_gate_up, gate_up, shrink_down, down = _FUSED_TILES[rows]
    if rows <= 32 and shape.width <= 512:  # too few K steps to fill a deep pipeline
        down = GemmTile(128, 64, stages=3)
    if rows == 128 and shape.width <= 1024:  # two programs on an SM hide each other's start
        down = replace(down, columns=128, stages=3)
    if rows == 128 and pairs < 512 * shape.experts:  # an adapter's rows seldom fill half a tile
        units = 1 if query.max_rank <= 16 else 2
        shrink_gate_up = ShrinkTile(units, 8 // units, 64, rows=64)
    return FusedPlan(
        rows=rows,
        sort_block=1024 if pairs <= 2048 else 4096,
        shrink_gate_up=shrink(shrink_gate_up, shape.activation.inputs, shape.hidden),
        gate_up=gemm(gate_up, shape.activation.inputs, shape.hidden, shape.width),
        shrink_down=shrink(shrink_down, 1, shape.width),
        down=gemm(down, 1, shape.width, shape.hidden),
    )


@hookimpl(trylast=True)
def moelora_kernel_plan(query: PlanQuery) -> Plan:
    shape = query.shape
    is_small = query.tokens * shape.top_k < _FUSED_FROM * shape.experts
    if is_small or shape.weights != "plain" or shape.dtype not in (torch.bfloat16, torch.float16):
        return staged_plan(query)
    return fused_plan(query)
