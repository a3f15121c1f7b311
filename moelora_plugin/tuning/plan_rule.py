"""The plan of last resort, derived from the shapes. Its constants come from sweeps on Hopper."""

from dataclasses import replace
from typing import TypeVar

from moelora_kernels.launch.tiles import (
    FusedPlan,
    GemmTile,
    GemvPlan,
    GemvTile,
    PairTile,
    Plan,
    RowTile,
    ShrinkTile,
    SortedPlan,
    StagedPlan,
    block_size,
)
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.tuning.query import H100, INTERPRETER, PlanQuery

_Tile = TypeVar("_Tile", ShrinkTile, GemmTile)

# From this many pairs for each expert, reading factors once for each pair costs more than a sort.
_SORTED_FROM = 32
# From this many, the persistent GEMM's tall tiles are full enough to win.
_PERSISTENT_FROM = {"plain": 64, "fp8_block": 128}
# Above this many 16-bit weights in an expert's gate and up, the other GEMM is 3 to 5% faster there.
_PERSISTENT_GATE_UP_TO = 12 * 2**20
# Batch invariance takes the tiles for this many: 64 rows, between those of decoding and prefill.
_INVARIANT_PAIRS = 32

# By the rows of a tile: for gate_up, then for down.
_SHRINKS = {
    16: (ShrinkTile(1, 8, 128), ShrinkTile(2, 4, 128)),
    32: (ShrinkTile(1, 8, 256, stages=3), ShrinkTile(4, 2, 128, stages=3)),
    64: (ShrinkTile(2, 4, 128, stages=3), ShrinkTile(4, 2, 64)),
    128: (ShrinkTile(2, 2, 64), ShrinkTile(4, 2, 64)),
}
_GEMMS = {
    "plain": {
        16: (GemmTile(64, 128, stages=3), GemmTile(64, 128, stages=3)),
        32: (GemmTile(64, 128, stages=3), GemmTile(128, 128, stages=3)),
        64: (GemmTile(64, 64, stages=3), GemmTile(128, 64, stages=3)),
        128: (GemmTile(128, 64, warps=8, group=8), GemmTile(256, 64, warps=8, group=8)),
    },
    "fp8": {
        16: (GemmTile(32, 256, stages=3), GemmTile(128, 128, stages=3)),
        32: (GemmTile(32, 256, stages=3), GemmTile(128, 128, stages=3)),
        64: (GemmTile(64, 128, stages=3), GemmTile(128, 128, stages=3)),
        128: (GemmTile(128, 128, warps=8, group=8), GemmTile(128, 128, stages=3, group=8)),
    },
    # Each step's product needs registers beside the sum's, which leaves room for 64 rows.
    "fp8_block": {
        16: (GemmTile(32, 128), GemmTile(128, 128, stages=3)),
        32: (GemmTile(32, 128), GemmTile(128, 128, stages=3)),
        64: (GemmTile(64, 128, stages=3, group=8), GemmTile(128, 128, stages=3, group=8)),
    },
}


def staged_plan(query: PlanQuery) -> StagedPlan:
    shape = query.shape
    # A few pairs wait on latency, so they load a whole rank at once. More wait on bandwidth.
    ranks = block_size(64, query.max_rank) if query.pairs <= 16 else 16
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


def gemv_plan(query: PlanQuery) -> GemvPlan:
    shape, ranks = query.shape, block_size(32, query.max_rank)
    columns = block_size(256 if shape.width > 4096 else 128, shape.width)

    def warps(most: int, length: int) -> int:
        return min(most, block_size(most * 256, max(256, length)) // 256)

    # With few outputs, each needs more threads to keep enough loads in flight.
    rows, most = (4, 8) if shape.hidden <= 2048 and not shape.is_fp8 else (8, 4)
    least = 16 if query.card.name == INTERPRETER else 2  # where each program takes milliseconds
    return GemvPlan(
        gate_up=GemvTile(
            least, warps(2 if shape.is_fp8 and shape.hidden <= 2048 else 4, shape.hidden)
        ),
        activate=PairTile(ranks, columns, warps=max(1, ranks * columns // 2048)),
        down=GemvTile(max(rows, least), warps(most, shape.top_k * shape.width)),
    )


def _fit_shared_memory(tile: _Tile, bytes_per_depth: int, query: PlanQuery) -> _Tile:
    limit = query.card.shared_bytes - 1024
    while tile.stages * tile.depth * bytes_per_depth > limit and tile.depth > 32:
        if tile.stages > 3:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, depth=tile.depth // 2)
    return tile


def _sort_block(query: PlanQuery) -> int:
    if query.pairs <= 16384:
        return 256 if query.pairs <= 64 else 1024
    return 4096 if query.shape.experts <= 128 else 2048  # so that all programs run at once


def _shrink_tiles(query: PlanQuery, rows: int) -> tuple[ShrinkTile, ShrinkTile]:
    shape, (gate_up, down) = query.shape, _SHRINKS[rows]
    if rows == 16 and query.pairs < shape.experts:  # the GEMM is short, so the shrink must be too
        gate_up, down = ShrinkTile(1, 8, 256, warps=2, stages=3), ShrinkTile(2, 4, 256)
    if rows == 16 and query.pairs > 4 * shape.experts and shape.int8_factors:  # half the bytes
        gate_up, down = ShrinkTile(2, 4, 128), ShrinkTile(4, 2, 256, stages=3)
    if rows == 64 and query.pairs >= 512 * shape.experts:  # a tile meets one or two adapters
        gate_up = _SHRINKS[128][0]
    if rows == 128 and query.pairs < 512 * shape.experts:  # an adapter seldom fills half a tile
        units = 1 if query.max_rank <= 16 else 2
        gate_up = ShrinkTile(units, 8 // units, 64, rows=64)
    if rows == 128 and query.pairs <= 128 * shape.experts:  # about one tile for each expert
        gate_up = ShrinkTile(1, 4, 128, stages=3, rows=32)
    if max(shape.experts, query.pairs // rows) < 32:  # few tiles: more programs, with long steps
        gate_up = down = ShrinkTile(1, 8, 512 if rows == 16 else 256, stages=3, rows=32)

    def fitted(tile: ShrinkTile, targets: int, inputs: int) -> ShrinkTile:
        programs = tile.programs * block_size(64, query.max_rank) // 16
        tile = replace(tile, programs=programs, depth=block_size(tile.depth, inputs))
        loaded = min(rows, tile.rows) + 16 * tile.units * targets
        return _fit_shared_memory(tile, loaded * shape.dtype.itemsize, query)

    return fitted(gate_up, shape.activation.inputs, shape.hidden), fitted(down, 1, shape.width)


def sorted_plan(query: PlanQuery) -> SortedPlan:
    for_each_expert = query.pairs // query.shape.experts
    if for_each_expert < 128:  # a tile meets many adapters, and there are few tiles
        rows = 32
        activate, add_down = RowTile(64, 4, stages=2, steps=1), RowTile(128, 4, stages=2, steps=1)
    else:  # a tile meets one or two of eight adapters, and so takes the pipelined loop
        rows = block_size(64, for_each_expert // 8)
        activate, add_down = RowTile(max(32, rows), 4), RowTile(64, 4)
        if query.card.shared_bytes < H100.shared_bytes:
            activate = replace(activate, columns=32)
    shrink_gate_up, shrink_down = _shrink_tiles(query, rows)
    return SortedPlan(rows, _sort_block(query), shrink_gate_up, activate, shrink_down, add_down)


def fused_plan(query: PlanQuery) -> FusedPlan:
    shape, tiles = query.shape, _GEMMS[query.shape.weights]
    persists = query.may_persist and query.pairs >= _PERSISTENT_FROM[shape.weights] * shape.experts
    # Twice the mean, so that few experts need a second tile and a second read of their weights.
    rows = block_size(max(tiles), 2 * query.pairs // shape.experts)
    gate_up, down = tiles[rows]
    if rows == 16 and query.pairs >= shape.experts:  # most experts have a tile
        if shape.weights == "fp8_block":  # wide enough to round its own output
            gate_up = GemmTile(64, 128, stages=3)
        elif shape.weights == "plain" and query.pairs > 4 * shape.experts:
            gate_up, down = GemmTile(64, 128), GemmTile(128, 128, stages=3, units=8)
    if persists:
        rows = 128
        if shape.is_fp8:  # for a layer that the persistent kernel turns out not to serve
            gate_up, down = replace(gate_up, warps=8), replace(down, warps=8)

    def fitted(tile: GemmTile, targets: int, inputs: int, outputs: int) -> GemmTile:
        is_large = targets > 1 and targets * inputs * outputs > _PERSISTENT_GATE_UP_TO
        tile = replace(
            tile,
            columns=block_size(tile.columns, outputs),
            depth=max(32, block_size(tile.depth, inputs)),
            tma=query.may_use_tma,
            persistent=persists and (shape.is_fp8 or not is_large),
        )
        itemsize = 1 if shape.is_fp8 else shape.dtype.itemsize
        return _fit_shared_memory(tile, (rows + tile.columns * targets) * itemsize, query)

    # With few K steps, or few rows for each weight, two programs on an SM hide each other's start.
    is_short = shape.width <= 512 or (
        rows == 128 and shape.width <= 1024 and query.pairs < 256 * shape.experts
    )
    if is_short and not shape.is_fp8:
        down = replace(down, columns=128, depth=64, warps=4, stages=3)
    shrink_gate_up, shrink_down = _shrink_tiles(query, rows)
    return FusedPlan(
        rows=rows,
        sort_block=_sort_block(query),
        shrink_gate_up=shrink_gate_up,
        gate_up=fitted(gate_up, shape.activation.inputs, shape.hidden, shape.width),
        shrink_down=shrink_down,
        down=fitted(down, 1, shape.width, shape.hidden),
    )


def invariant_plan(query: PlanQuery) -> Plan:
    """The same order of sums at every batch size, whatever adapters share a tile.

    Each step of an expand takes one unit, and so adds only zeros to the rows of other slots.
    """
    shape = query.shape
    fixed = replace(query, tokens=max(1, _INVARIANT_PAIRS * shape.experts // shape.top_k))
    if query.may_fuse:
        fused = fused_plan(fixed)
        gate_up, down = replace(fused.gate_up, units=1), replace(fused.down, units=1)
        return replace(fused, gate_up=gate_up, down=down, sort_block=_sort_block(query))
    if query.may_sort:
        plan = sorted_plan(fixed)
        activate, add_down = replace(plan.activate, units=1), replace(plan.add_down, units=1)
        return replace(plan, activate=activate, add_down=add_down, sort_block=_sort_block(query))
    return staged_plan(fixed)


def gain_plan(query: PlanQuery) -> Plan:
    """For a batch that may have DoRA on the experts."""
    if query.may_fuse:
        return fused_plan(replace(query, card=replace(query.card, has_persistent_gemm=False)))
    return moelora_kernel_plan(query)


def whole_layer_plan(query: PlanQuery) -> GemvPlan | FusedPlan:
    # The GEMV path reads an expert's weights again for each of its pairs.
    seldom_meet = query.tokens == 1 or query.pairs <= min(32, query.shape.experts // 4)
    return gemv_plan(query) if seldom_meet else fused_plan(query)


@hookimpl(trylast=True)
def moelora_kernel_plan(query: PlanQuery) -> Plan:
    shape = query.shape
    if not query.may_fuse:
        is_large = query.may_sort and query.pairs >= _SORTED_FROM * shape.experts
        return sorted_plan(query) if is_large else staged_plan(query)
    plan = whole_layer_plan(query)
    # On FP8 with no blocks, the host rounds in launches of its own.
    if isinstance(plan, GemvPlan) or query.pairs >= 32 or shape.weights == "fp8":
        return plan
    # Fewer pairs must fill the GPU with tiles of gate_up, and not wait on one long shrink.
    fills = shape.weights == "plain" and query.pairs * shape.width >= 6144 and shape.width <= 4096
    return plan if fills else staged_plan(query)
