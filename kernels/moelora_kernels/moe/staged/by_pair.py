"""The staged path's three kernels for small batches.

Programs work on single pairs, so nothing is sorted. Each kernel loads the first block of ranks
before it loops over the rest, so that for usual ranks all its loads are in flight at once.
"""

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous, chain_arguments
from moelora_kernels.launch.tiles import PairTile
from moelora_kernels.moe.activation import activate, activation_arguments
from moelora_kernels.moe.layer import LoraLayer, Routing
from moelora_kernels.table import (
    DOWN,
    GATE,
    UP,
    A,
    B,
    as_float32,
    find_entry,
    load_offset,
    load_rank,
    load_rows,
    load_scale,
    scale_ranks,
    table_arguments,
)


@triton.jit
def _shrink_pairs(
    x: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    shrunk: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x [tokens, hidden] to shrunk [pairs, 2, ranks].

    Grid: (pairs, programs that share out the ranks, gate and up).
    """
    pair = tl.program_id(0).to(tl.int64)
    target = UP - tl.program_id(2)
    expert, slot = tl.load(experts + pair), tl.load(slots + pair // TOP_K)
    present = (expert >= 0) & (slot >= 0) & (slot < SLOTS)
    entry = find_entry(table, slot, expert, target, SLOT_STRIDE)
    a_at, rank = load_offset(entry, present, A, ALIGN), load_rank(entry, present)
    scale = load_scale(entry, present)
    for first in range(tl.program_id(1) * RANKS, rank, tl.num_programs(1) * RANKS):
        r = first + tl.arange(0, RANKS)
        by_rank = scale_ranks(scale, arena, entry, r, r < rank, shrunk)
        products = tl.zeros((RANKS, BLOCK_N), tl.float32)
        for start in tl.static_range(0, HIDDEN, BLOCK_N):
            k = start + tl.arange(0, BLOCK_N)
            a = load_rows(arena, a_at + r * HIDDEN, r < rank, k, HIDDEN)
            row = tl.load(x + pair // TOP_K * HIDDEN + k[None, :], k[None, :] < HIDDEN, 0.0)
            products += as_float32(a) * row.to(tl.float32)
        own = shrunk + (pair * 2 + target) * MAX_RANK + r
        tl.store(own, tl.sum(products, 1) * by_rank, r < rank)


def shrink_pairs(
    layer: LoraLayer, routing: Routing, x: torch.Tensor, shrunk: torch.Tensor, tile: PairTile
) -> None:
    """shrunk[p, target, :rank] = scale A x, for gate and up. `shrunk` is float32."""
    shape = layer.shape
    rank_programs = triton.cdiv(min(layer.max_down_rank, 64), tile.ranks)
    _shrink_pairs[routing.pairs, rank_programs, shape.activation.inputs](
        x,
        routing.experts,
        routing.slots,
        shrunk,
        **table_arguments(layer),
        SLOTS=layer.slots,
        TOP_K=shape.top_k,
        HIDDEN=shape.hidden,
        MAX_RANK=layer.max_gate_up_rank,
        RANKS=tile.ranks,
        BLOCK_N=tile.columns,
        num_warps=tile.warps,
    )


@triton.jit
def _expand(b: tl.tensor, shrunk: tl.tensor, r: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return tl.sum(as_float32(b) * tl.load(shrunk + r, r < rank, 0.0)[:, None], 0)


@triton.jit
def _activate_pairs(
    gate_up: tl.tensor,
    shrunk: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    hidden: tl.tensor,
    partials: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_GATE_UP_RANK: tl.constexpr,
    MAX_DOWN_RANK: tl.constexpr,
    WEIGHTED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """gate_up [pairs, 2 width] to hidden [pairs, width], and parts of its shrink.

    Grid: pairs x PARTS of the width. The routing is older than the GEMM before this kernel.
    """
    PARTS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    pair, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    n, r = part * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, RANKS)
    expert, slot = tl.load(experts + pair), tl.load(slots + pair // TOP_K)
    weight = tl.load(weights + pair) if WEIGHTED else 1.0
    present = (expert >= 0) & (slot >= 0) & (slot < SLOTS)
    gate_entry = find_entry(table, slot, expert, GATE, SLOT_STRIDE)
    up_entry = find_entry(table, slot, expert, UP, SLOT_STRIDE)
    down_entry = find_entry(table, slot, expert, DOWN, SLOT_STRIDE)
    gate_at, gate_rank = load_offset(gate_entry, present, B, ALIGN), load_rank(gate_entry, present)
    up_at, up_rank = load_offset(up_entry, present, B, ALIGN), load_rank(up_entry, present)
    down_at, down_rank = load_offset(down_entry, present, A, ALIGN), load_rank(down_entry, present)
    scale = load_scale(down_entry, present) * weight

    a = load_rows(arena, down_at + r * WIDTH, r < down_rank, n, WIDTH)
    by_rank = scale_ranks(scale, arena, down_entry, r, r < down_rank, partials)
    up_b = load_rows(arena, up_at + r * WIDTH, r < up_rank, n, WIDTH)
    gate_b = load_rows(arena, gate_at + r * WIDTH, r < gate_rank, n, WIDTH)

    await_previous(CHAINED)
    if not GATED:
        up = tl.load(gate_up + pair * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
        gate = up
    else:
        row = gate_up + pair * 2 * WIDTH + n * (2 if INTERLEAVED else 1)
        gate = tl.load(row, n < WIDTH, 0.0).to(tl.float32)
        up = tl.load(row + (1 if INTERLEAVED else WIDTH), n < WIDTH, 0.0).to(tl.float32)
    gate_shrunk = shrunk + pair * 2 * MAX_GATE_UP_RANK
    up_shrunk = gate_shrunk + MAX_GATE_UP_RANK
    up += _expand(up_b, up_shrunk, r, up_rank)
    if GATED:
        gate += _expand(gate_b, gate_shrunk, r, gate_rank)
    for first in range(RANKS, tl.maximum(gate_rank, up_rank), RANKS):
        later = first + r
        up_b = load_rows(arena, up_at + later * WIDTH, later < up_rank, n, WIDTH)
        gate_b = load_rows(arena, gate_at + later * WIDTH, later < gate_rank, n, WIDTH)
        up += _expand(up_b, up_shrunk, later, up_rank)
        if GATED:
            gate += _expand(gate_b, gate_shrunk, later, gate_rank)

    h = activate(gate, up, FUNCTION, GATED, LIMIT, ALPHA, BETA)
    tl.store(hidden + pair * WIDTH + n, h, n < WIDTH)

    out = partials + (pair * PARTS + part) * MAX_DOWN_RANK + r
    tl.store(out, tl.sum(as_float32(a) * h[None, :], 1) * by_rank, r < down_rank)
    for first in range(RANKS, down_rank, RANKS):
        live = first + r < down_rank
        more = load_rows(arena, down_at + (first + r) * WIDTH, live, n, WIDTH)
        by_later = scale_ranks(scale, arena, down_entry, first + r, live, partials)
        tl.store(out + first, tl.sum(as_float32(more) * h[None, :], 1) * by_later, live)


def activate_pairs(
    layer: LoraLayer,
    routing: Routing,
    gate_up: torch.Tensor,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: PairTile,
) -> torch.Tensor:
    """hidden[p] = activation(gate_up[p] + B shrunk[p]).

    Returns partials [pairs, parts, rank], whose parts sum to weight * scale * A_down hidden[p].
    """
    shape = layer.shape
    parts = triton.cdiv(shape.width, tile.columns)
    partials = shrunk.new_empty((routing.pairs, parts, layer.max_down_rank))
    _activate_pairs[(routing.pairs * parts,)](
        gate_up,
        shrunk,
        routing.experts,
        routing.weights,
        routing.slots,
        hidden,
        partials,
        **table_arguments(layer),
        **activation_arguments(shape.activation),
        SLOTS=layer.slots,
        TOP_K=shape.top_k,
        WIDTH=shape.width,
        MAX_GATE_UP_RANK=layer.max_gate_up_rank,
        MAX_DOWN_RANK=layer.max_down_rank,
        WEIGHTED=not shape.weight_on_input,
        INTERLEAVED=shape.activation.interleaved,
        RANKS=tile.ranks,
        BLOCK_N=tile.columns,
        **chain_arguments(),
        num_warps=tile.warps,
    )
    return partials


@triton.jit
def sum_parts(
    partials: tl.tensor, live: tl.tensor, MAX_RANK: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    shrunk = tl.zeros(live.shape, tl.float32)
    # One load for each part: after a 2D load, Triton would move B into that load's layout.
    for part in tl.static_range(PARTS):
        shrunk += tl.load(partials + part * MAX_RANK, live, 0.0)
    return shrunk[:, None]


@triton.jit
def _down_products(
    arena: tl.tensor,
    b_at: tl.tensor,
    rank: tl.tensor,
    partials: tl.tensor,
    r: tl.tensor,
    n: tl.tensor,
    HIDDEN: tl.constexpr,
    MAX_RANK: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    b = load_rows(arena, b_at + r * HIDDEN, r < rank, n, HIDDEN)
    return as_float32(b) * sum_parts(partials + r, r < rank, MAX_RANK, PARTS)


@triton.jit
def _total_pairs(
    rows: tl.tensor,
    row_weights: tl.tensor,
    partials: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    MAX_RANK: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The host's rows [pairs, hidden], and the parts of the shrink, to out [tokens, hidden].

    Grid: tokens x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    slot = tl.load(slots + token)
    # Lane j holds rank j % RANKS of the token's choice j // RANKS.
    lane = tl.arange(0, CHOICES * RANKS)
    r = lane % RANKS
    total = tl.zeros((BLOCK_N,), tl.float32)
    for first_choice in tl.static_range(0, TOP_K, CHOICES):
        choice = first_choice + tl.arange(0, CHOICES)
        routed = tl.load(experts + token * TOP_K + choice, choice < TOP_K, -1) >= 0
        base = load_rows(rows, (token * TOP_K + choice) * HIDDEN, choice < TOP_K, n, HIDDEN)
        if row_weights is not None:
            base *= tl.load(row_weights + token * TOP_K + choice, choice < TOP_K, 0.0)[:, None]

        pair = token * TOP_K + first_choice + lane // RANKS
        expert = tl.load(experts + pair, first_choice + lane // RANKS < TOP_K, -1)
        present = (expert >= 0) & (slot >= 0) & (slot < SLOTS)
        entry = find_entry(table, slot, expert, DOWN, SLOT_STRIDE)
        b_at, rank = load_offset(entry, present, B, ALIGN), load_rank(entry, present)
        own = partials + pair * (PARTS * MAX_RANK)
        products = _down_products(arena, b_at, rank, own, r, n, HIDDEN, MAX_RANK, PARTS)
        if MAX_RANK > RANKS:
            for first in range(RANKS, tl.max(rank), RANKS):
                later = first + r
                products += _down_products(
                    arena, b_at, rank, own, later, n, HIDDEN, MAX_RANK, PARTS
                )
        total += tl.sum(products, 0) + tl.sum(
            tl.where(routed[:, None], base.to(tl.float32), 0.0), 0
        )
    tl.store(out + token * HIDDEN + n, total, n < HIDDEN)


def total_pairs(
    layer: LoraLayer,
    routing: Routing,
    rows: torch.Tensor,
    partials: torch.Tensor,
    out: torch.Tensor,
    tile: PairTile,
) -> None:
    """out[t] = the sum, over the pairs of t, of rows[p] + B_down sum(partials[p])."""
    shape = layer.shape
    _total_pairs[(routing.tokens * triton.cdiv(shape.hidden, tile.columns),)](
        rows,
        routing.weights if shape.unweighted_rows else None,
        partials,
        routing.experts,
        routing.slots,
        out,
        **table_arguments(layer),
        SLOTS=layer.slots,
        TOP_K=shape.top_k,
        HIDDEN=shape.hidden,
        MAX_RANK=layer.max_down_rank,
        PARTS=partials.shape[1],
        CHOICES=min(8, triton.next_power_of_2(shape.top_k)),
        RANKS=tile.ranks,
        BLOCK_N=tile.columns,
        **chain_arguments(),
        num_warps=tile.warps,
    )
