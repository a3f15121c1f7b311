"""The fused path: our own two GEMMs over sorted rows, with adapters as extra K steps."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moelora_kernels.activation import activate, activation_arguments
from moelora_kernels.layer import BaseWeights, LoraLayer, Routing
from moelora_kernels.sort import (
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
    GATE,
    UP,
    A,
    B,
    find_entry,
    load_offset,
    load_rank,
    load_rows,
    load_scale,
    table_arguments,
)
from moelora_kernels.tiles import GemmTile, ShrinkTile


@triton.jit
def _load_depth(pointers: tl.tensor, start: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The next K step of a tile whose second axis runs along K."""
    if tl.constexpr(K) % pointers.shape[1] == 0:
        tile = tl.load(pointers + start)
    else:
        tile = tl.load(
            pointers + start, (start + tl.arange(0, pointers.shape[1]) < K)[None, :], 0.0
        )
    return tile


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
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tl.program_id(0) // PROGRAMS, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    if first_row >= end_row:
        return
    k, lane = tl.arange(0, DEPTH), tl.arange(0, UNITS * TARGETS * UNIT)
    part = lane // UNIT % TARGETS
    target = (DOWN if IS_DOWN else UP + 1 - TARGETS) + part
    for unit in range(first_unit + tl.program_id(0) % PROGRAMS * UNITS, end_unit, PROGRAMS * UNITS):
        slot, first_rank = load_units(units, unit + lane // (TARGETS * UNIT), end_unit)
        r = first_rank + lane % UNIT
        entry = find_entry(table, slot, expert, target, SLOT_STRIDE)
        a_rows = load_offset(entry, slot >= 0, A, ALIGN) + r * K
        live = r < load_rank(entry, slot >= 0)
        scale = load_scale(entry, slot >= 0)

        begin, end = first_row, end_row
        if ROWS < TILE_ROWS:  # visit only the rows of these units' slots
            first_slot, _ = load_units(units, unit, end_unit)
            last_slot, _ = load_units(units, tl.minimum(unit + UNITS, end_unit) - 1, end_unit)
            every_row = first_row + tl.arange(0, TILE_ROWS)
            every_slot = tl.load(row_slots + every_row, every_row < end_row, 1 << 30)
            begin = first_row + tl.sum((every_slot < first_slot).to(tl.int32))
            end = first_row + tl.sum((every_slot <= last_slot).to(tl.int32))
        for block in range(begin, end, ROWS):
            row = block + tl.arange(0, ROWS)
            row_slot = tl.load(row_slots + row, row < end, -2)
            source = row if IS_DOWN else tl.load(row_pairs + row, row < end, 0) // TOP_K
            x_rows = source.to(tl.int64) * K
            total = tl.zeros((ROWS, UNITS * TARGETS * UNIT), tl.float32)
            for start in range(0, K, DEPTH):
                a = load_rows(arena, a_rows, live, start + k, K).to(x.dtype.element_ty)
                total = tl.dot(load_rows(x, x_rows, row < end, start + k, K), a.T, total)
            # Every row met every unit; a row keeps only its own slot's.
            at = row.to(tl.int64)[:, None] * (TARGETS * MAX_RANK) + (part * MAX_RANK + r)[None, :]
            tl.store(shrunk + at, total * scale[None, :], row_slot[:, None] == slot[None, :])


def shrink_rows(
    layer: LoraLayer, order: SortedPairs, x: torch.Tensor, tile: ShrinkTile, *, down: bool
) -> torch.Tensor:
    """shrunk[row, target] = scale A x, padded with zeros to whole units.

    For gate and up, `x` has a row for each token; for down, one for each sorted row.
    """
    targets = 1 if down else layer.shape.activation.inputs
    max_rank = layer.max_down_rank if down else layer.max_gate_up_rank
    max_rank = triton.cdiv(max_rank, UNIT_RANKS) * UNIT_RANKS
    shrunk = x.new_empty((len(order.pairs), targets, max_rank))
    _shrink_rows[(len(order.tiles) * tile.programs,)](
        x,
        shrunk,
        order.pairs,
        order.slots,
        order.tiles,
        order.units,
        **table_arguments(layer),
        IS_DOWN=down,
        TARGETS=targets,
        TOP_K=layer.shape.top_k,
        K=x.shape[1],
        MAX_RANK=max_rank,
        PROGRAMS=tile.programs,
        TILE_ROWS=order.tile_rows,
        ROWS=min(tile.rows, order.tile_rows),
        UNITS=tile.units,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return shrunk


@triton.jit
def _load_weights(
    weights: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    offsets: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        tile = weights.load([expert, first_column, start]).reshape(offsets.shape)
    else:
        tile = _load_depth(weights + offsets, start, K)
    return tile.T


@triton.jit
def _expand_step(
    total: tl.tensor,
    shrunk: tl.tensor,
    mine: tl.tensor,
    entry: tl.tensor,
    present: tl.tensor,
    r: tl.tensor,
    n: tl.tensor,
    arena: tl.tensor,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    b_rows = load_offset(entry, present, B, ALIGN) + r * N
    b = load_rows(arena, b_rows, r < load_rank(entry, present), n, N)
    s = tl.load(shrunk[:, None] + r[None, :], mine, 0.0)
    return tl.dot(s, b.to(s.dtype), total)


@triton.jit(do_not_specialize=["tile_count"])
def _gemm(
    x: tl.tensor,
    gate_weights: tl.tensor,
    weights: tl.tensor,
    gate_bias: tl.tensor,
    bias: tl.tensor,
    router_weights: tl.tensor,
    shrunk: tl.tensor,
    out: tl.tensor,
    row_pairs: tl.tensor,
    row_slots: tl.tensor,
    tiles: tl.tensor,
    units: tl.tensor,
    tile_count: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_DOWN: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BIAS_EXPERT_STRIDE: tl.constexpr,
    BIAS_COLUMN_STRIDE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNITS: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    HAS_GATE: tl.constexpr = GATED and not IS_DOWN
    GROUP_PROGRAMS: tl.constexpr = GROUP * ((N + COLUMNS - 1) // COLUMNS)
    tile = tl.program_id(0) // GROUP_PROGRAMS * GROUP + tl.program_id(0) % GROUP
    if tile >= tile_count:
        return
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tile, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    if first_row >= end_row:
        return
    first_column = tl.program_id(0) % GROUP_PROGRAMS // GROUP * COLUMNS
    n, k = first_column + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    row = first_row + tl.arange(0, ROWS)
    # Lanes past an edge repeat the last row or column, so that loads need no mask.
    safe_row, safe_n = tl.minimum(row, end_row - 1), tl.minimum(n, N - 1)
    pair = tl.load(row_pairs + safe_row)
    row_slot = tl.load(row_slots + row, row < end_row, -2)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    gate = tl.zeros((ROWS, COLUMNS), tl.float32)
    lane = tl.arange(0, UNITS * UNIT)
    row_shrunk = shrunk + row.to(tl.int64) * ((2 if HAS_GATE else 1) * MAX_RANK)
    for unit in tl.range(first_unit, end_unit, UNITS, num_stages=1):
        slot, first_rank = load_units(units, unit + lane // UNIT, end_unit)
        r = first_rank + lane % UNIT
        mine = row_slot[:, None] == slot[None, :]
        entry = find_entry(table, slot, expert, DOWN if IS_DOWN else UP, SLOT_STRIDE)
        own = row_shrunk + (MAX_RANK if HAS_GATE else 0)
        total = _expand_step(total, own, mine, entry, slot >= 0, r, n, arena, N, ALIGN)
        if HAS_GATE:
            entry = find_entry(table, slot, expert, GATE, SLOT_STRIDE)
            gate = _expand_step(gate, row_shrunk, mine, entry, slot >= 0, r, n, arena, N, ALIGN)

    source = safe_row if IS_DOWN else pair // TOP_K
    input_offsets = source.to(tl.int64)[:, None] * K + k[None, :]
    offsets = expert.to(tl.int64) * EXPERT_STRIDE + safe_n[:, None] * COLUMN_STRIDE + k[None, :]
    for start in range(0, K, DEPTH):
        if TMA and IS_DOWN:
            inputs = x.load([first_row, start])
        else:
            inputs = _load_depth(x + input_offsets, start, K)
        w = _load_weights(weights, expert, first_column, offsets, start, K, TMA)
        total = tl.dot(inputs, w, total)
        if HAS_GATE:
            w = _load_weights(gate_weights, expert, first_column, offsets, start, K, TMA)
            gate = tl.dot(inputs, w, gate)

    if bias is not None:
        bias_at = expert * BIAS_EXPERT_STRIDE + safe_n[None, :] * BIAS_COLUMN_STRIDE
        total += tl.load(bias + bias_at)
        if HAS_GATE:
            gate += tl.load(gate_bias + bias_at)
    if not IS_DOWN:
        total = activate(gate, total, FUNCTION, GATED, LIMIT, ALPHA, BETA)
    elif router_weights is not None:
        total *= tl.load(router_weights + pair)[:, None]
    destination = (pair if IS_DOWN else row).to(tl.int64)
    inside = (row < end_row)[:, None] & (n < N)[None, :]
    tl.store(out + destination[:, None] * N + n[None, :], total, inside)


def _launch_gemm(
    layer: LoraLayer,
    order: SortedPairs,
    x: torch.Tensor,
    weights: tuple[torch.Tensor, torch.Tensor],
    biases: tuple[torch.Tensor, torch.Tensor] | tuple[None, None],
    router_weights: torch.Tensor | None,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    tile: GemmTile,
    *,
    down: bool,
) -> None:
    _, columns, depth = weights[1].shape
    bias_strides = (0, 0) if biases[1] is None else biases[1].stride()
    operands: list[object] = [x, *weights]
    if tile.tma:
        block = [1, tile.columns, tile.depth]
        operands[1:] = [TensorDescriptor.from_tensor(w, block) for w in weights]
        if down:
            operands[0] = TensorDescriptor.from_tensor(x, [order.tile_rows, tile.depth])
    groups = triton.cdiv(len(order.tiles), tile.group)
    _gemm[(groups * tile.group * triton.cdiv(columns, tile.columns),)](
        *operands,
        *biases,
        router_weights,
        shrunk,
        out,
        order.pairs,
        order.slots,
        order.tiles,
        order.units,
        len(order.tiles),
        **table_arguments(layer),
        **activation_arguments(layer.shape.activation),
        IS_DOWN=down,
        TOP_K=layer.shape.top_k,
        N=columns,
        K=depth,
        EXPERT_STRIDE=weights[1].stride(0),
        COLUMN_STRIDE=weights[1].stride(1),
        BIAS_EXPERT_STRIDE=bias_strides[0],
        BIAS_COLUMN_STRIDE=bias_strides[1],
        MAX_RANK=shrunk.shape[2],
        ROWS=order.tile_rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        UNITS=tile.units,
        GROUP=tile.group,
        TMA=tile.tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def gate_up_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: GemmTile,
) -> None:
    """hidden[row] = activation(W x + bias + B shrunk[row]), in sorted order."""
    split = layer.shape.activation.split
    biases = (None, None) if base.gate_up_bias is None else split(base.gate_up_bias, 1)
    weights = split(base.gate_up, 1)
    _launch_gemm(layer, order, x, weights, biases, None, shrunk, hidden, tile, down=False)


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
    """rows[pair] = weight (W hidden[row] + bias + B shrunk[row]), back in pair order."""
    biases = (None, None) if base.down_bias is None else (base.down_bias, base.down_bias)
    weights = (base.down, base.down)
    router = None if layer.shape.weight_on_input else routing.weights
    _launch_gemm(layer, order, hidden, weights, biases, router, shrunk, rows, tile, down=True)


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        # An unrouted row holds anything. Dropping it after the load keeps the loads independent.
        row = tl.load(rows + pair * HIDDEN + n, n < HIDDEN, 0.0)
        total += tl.where(tl.load(experts + pair) >= 0, row.to(tl.float32), 0.0)
    tl.store(out + token * HIDDEN + n, total, n < HIDDEN)


def sum_rows(routing: Routing, rows: torch.Tensor, out: torch.Tensor) -> None:
    """out[t] = the sum of rows[p] over the routed pairs of t."""
    tokens, hidden = out.shape
    columns = min(1024, triton.next_power_of_2(hidden))
    _sum_rows[(tokens * triton.cdiv(hidden, columns),)](
        rows, routing.experts, out, routing.experts.shape[1], hidden, columns
    )
