"""The GEMV path's two passes over the base weights, for a token or two.

Nothing is sorted, and `by_pair.activate_pairs` runs between them. The first pass treats the rows of
A as more rows of the weights. The second also sums over a token's experts.

A *lane* is the few neighbouring values of a row that one thread loads.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv, next_power_of_2
from moelora_kernels.launch.tiles import GemvTile
from moelora_kernels.moe.fp8 import Scaling, weight_scaling
from moelora_kernels.moe.layer import BaseWeights, LayerShape, LoraLayer, Routing
from moelora_kernels.moe.staged.by_pair import sum_parts
from moelora_kernels.table import (
    DOWN,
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
)


@triton.jit
def _load_lanes(source: tl.tensor, at: tl.tensor, live: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """FP8 would take longer lanes than its inputs, which would then pass through shared memory."""
    return tl.load(tl.max_contiguous(source + at, (1, LANE)), live, 0.0)


@triton.jit
def _products(matrix: tl.tensor, vector: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """[rows, lanes]. Each thread sums its own."""
    products = as_float32(matrix) * vector.to(tl.float32)
    return tl.sum(products.reshape(matrix.shape[0], matrix.shape[1] // LANE, LANE), 2)


@triton.jit
def _load_scales(
    scales: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    row: tl.tensor,
    k: tl.tensor,
    live: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """[rows or 1, lanes]."""
    at = expert * SCALING.expert_stride + k // SCALING.depth * SCALING.depth_stride
    if tl.constexpr(SCALING.channels) % row.shape[0] == 0:
        row = first_row
    return tl.load(scales + at + row // SCALING.channels * SCALING.channel_stride, live, 0.0)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["scales"])
def _gate_up_pairs(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    gate_up: tl.tensor,
    shrunk: tl.tensor,
    pairs: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    SCALING: tl.constexpr,
    MAX_RANK: tl.constexpr,
    LANE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TARGETS: tl.constexpr,
    SHRINKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [tokens, K] to gate_up [pairs, N] and shrunk [pairs, 2, MAX_RANK].

    Grid: (TARGETS x SHRINKS, which share out the ranks, then blocks of BLOCK_N rows) x pairs.
    """
    await_previous(CHAINED)
    block, pair = tl.program_id(0) // pairs, (tl.program_id(0) % pairs).to(tl.int64)
    expert, slot = tl.load(experts + pair), tl.load(slots + pair // TOP_K)
    if expert < 0:
        return
    row, column = tl.arange(0, BLOCK_N), tl.arange(0, LANES * LANE)[None, :]
    x += pair // TOP_K * K
    if block < TARGETS * SHRINKS:
        present, target = (slot >= 0) & (slot < SLOTS), UP - block // SHRINKS
        entry = find_entry(table, slot, expert, target, SLOT_STRIDE)
        a_at, rank = load_offset(entry, present, A, ALIGN), load_rank(entry, present)
        scale = load_scale(entry, present)
        for first in range(block % SHRINKS * BLOCK_N, rank, SHRINKS * BLOCK_N):
            r = first + row
            by_rank = scale_ranks(scale, arena, entry, r, r < rank, shrunk)
            total = tl.zeros((BLOCK_N, LANES), tl.float32)
            for start in tl.static_range(0, K, LANES * LANE):
                k = start + column
                live = (r < rank)[:, None] & (k < K)
                a = _load_lanes(arena, a_at + r[:, None] * K + k, live, LANE)
                total += _products(a, _load_lanes(x, k, k < K, LANE), LANE)
            own = shrunk + (pair * 2 + target) * MAX_RANK + r
            tl.store(own, tl.sum(total, 1) * by_rank, r < rank)
    else:
        first_row = (block - TARGETS * SHRINKS) * BLOCK_N
        n = first_row + row
        safe_n = (n if N % BLOCK_N == 0 else tl.minimum(n, N - 1))[:, None]
        weights += expert.to(tl.int64) * EXPERT_STRIDE
        total = tl.zeros((BLOCK_N, LANES), tl.float32)
        for start in tl.static_range(0, K, LANES * LANE):
            k = start + column
            matrix = _load_lanes(weights, safe_n * CHANNEL_STRIDE + k, k < K, LANE)
            products = _products(matrix, _load_lanes(x, k, k < K, LANE), LANE)
            if SCALING is not None:
                k = start + tl.arange(0, LANES)[None, :] * LANE
                products *= _load_scales(scales, expert, first_row, safe_n, k, k < K, SCALING)
            total += products
        result = tl.sum(total, 1)
        if bias is not None:
            result += tl.load(bias + expert * BIAS_STRIDE + n, n < N)
        tl.store(gate_up + pair * N + n, result, n < N)


@triton.jit
def _of_choice(
    values: tl.tensor, at: tl.tensor, START: tl.constexpr, END: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """values[at // K], or -1 from END on. Scalar loads leave the layout of `at` as it is."""
    found = tl.full(at.shape, -1, values.dtype.element_ty)
    for choice in tl.static_range((END - 1) // K, START // K - 1, -1):
        found = tl.where(at < (choice + 1) * K, tl.load(values + choice), found)
    return found


@triton.jit(do_not_specialize_on_alignment=["scales"])
def _down_pairs(
    hidden: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    router_weights: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    SCALING: tl.constexpr,
    MAX_RANK: tl.constexpr,
    LANE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    RANKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """hidden [pairs, K], and partials [pairs, PARTS, MAX_RANK] of its shrink, to out [tokens, N].

    Grid: tokens x blocks of BLOCK_N rows of the weights.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    STEP: tl.constexpr = LANES * LANE
    token, first_row = (
        (tl.program_id(0) // BLOCKS).to(tl.int64),
        tl.program_id(0) % BLOCKS * BLOCK_N,
    )
    n, lane = first_row + tl.arange(0, BLOCK_N), tl.arange(0, LANES)[None, :] * LANE
    safe_n = (n if N % BLOCK_N == 0 else tl.minimum(n, N - 1))[:, None]
    column = tl.arange(0, STEP)[None, :]  # of the token's hidden rows, which lie end to end
    experts += token * TOP_K

    # The first weights and the first ranks of B load while the activation runs.
    expert = _of_choice(experts, column, 0, min(STEP, TOP_K * K), K)
    at = expert.to(tl.int64) * EXPERT_STRIDE + safe_n * CHANNEL_STRIDE + column % K
    matrix = _load_lanes(weights, at, expert >= 0, LANE)
    slot, choice = tl.load(slots + token), tl.arange(0, CHOICES * RANKS) // RANKS
    chosen, r = tl.load(experts + choice, choice < TOP_K, -1), tl.arange(0, CHOICES * RANKS) % RANKS
    slot += tl.zeros_like(chosen)  # Triton 3.9's interpreter cannot broadcast a comparison
    present = (chosen >= 0) & (slot >= 0) & (slot < SLOTS)
    entry = find_entry(table, slot, chosen, DOWN, SLOT_STRIDE)
    b_at, rank = load_offset(entry, present, B, ALIGN), load_rank(entry, present)
    b = load_rows(arena, b_at + r * N, r < rank, n, N)
    await_previous(CHAINED)

    own = partials + (token * TOP_K + choice) * (PARTS * MAX_RANK) + r
    delta = as_float32(b) * sum_parts(own, r < rank, MAX_RANK, PARTS)
    total = tl.zeros((BLOCK_N, LANES), tl.float32)
    for start in tl.static_range(0, TOP_K * K, STEP):
        if start > 0:
            expert = _of_choice(experts, start + column, start, min(start + STEP, TOP_K * K), K)
            at = expert.to(tl.int64) * EXPERT_STRIDE + safe_n * CHANNEL_STRIDE
            matrix = _load_lanes(weights, at + (start + column) % K, expert >= 0, LANE)
        row = _load_lanes(hidden + token * (TOP_K * K), start + column, expert >= 0, LANE)
        products, k = _products(matrix, row, LANE), (start + lane) % K
        owner = _of_choice(experts, start + lane, start, min(start + STEP, TOP_K * K), K)
        if SCALING is not None:
            products *= _load_scales(scales, owner, first_row, safe_n, k, owner >= 0, SCALING)
        if bias is not None:
            products += tl.load(bias + owner * BIAS_STRIDE + safe_n, (owner >= 0) & (k == 0), 0.0)
        if router_weights is not None:
            own_weights = router_weights + token * TOP_K
            weight = _of_choice(own_weights, start + lane, start, min(start + STEP, TOP_K * K), K)
            products *= tl.where(owner >= 0, weight, 0.0)
        total += products
    if MAX_RANK > RANKS:
        for first in range(RANKS, tl.max(rank), RANKS):
            live = first + r < rank
            b = load_rows(arena, b_at + (first + r) * N, live, n, N)
            delta += as_float32(b) * sum_parts(own + first, live, MAX_RANK, PARTS)
    tl.store(out + token * N + n, tl.sum(total, 1) + tl.sum(delta, 0), n < N)


def _layout(
    layer: LoraLayer, base: BaseWeights, *, down: bool
) -> tuple[Scaling | None, tuple[int, ...]]:
    """What `_constants` takes after the tile and the shape."""
    weights, bias = (base.down, base.down_bias) if down else (base.gate_up, base.gate_up_bias)
    strides = layer.table.stride(0), *weights.stride()[:2], 0 if bias is None else bias.stride(0)
    max_rank = layer.max_down_rank if down else layer.max_gate_up_rank
    return weight_scaling(base, 1, down=down), (layer.slots, max_rank, *weights.shape[1:], *strides)


def _constants(
    tile: GemvTile, shape: LayerShape, scaling: Scaling | None, sizes: tuple[int, ...]
) -> dict[str, object]:
    slots, max_rank, outputs, inputs, slot_stride, expert_stride, channel_stride, bias_stride = (
        sizes
    )
    depth = scaling.depth if scaling else 0  # a lane lies within one block of scales
    return {
        "SLOT_STRIDE": slot_stride,
        "ALIGN": shape.alignment,
        "SLOTS": slots,
        "TOP_K": shape.top_k,
        "N": outputs,
        "K": inputs,
        "EXPERT_STRIDE": expert_stride,
        "CHANNEL_STRIDE": channel_stride,
        "BIAS_STRIDE": bias_stride,
        "SCALING": scaling,
        "MAX_RANK": max_rank,
        "LANE": math.gcd(8, shape.alignment, channel_stride, depth),
        "LANES": 32 * tile.warps,
        "BLOCK_N": tile.rows,
        "num_warps": tile.warps,
    }


@functools.cache
def _gate_up_launch(
    shrinks: int, tile: GemvTile, shape: LayerShape, scaling: Scaling | None, sizes: tuple[int, ...]
) -> Launch:
    constants = _constants(tile, shape, scaling, sizes)
    return Launch(_gate_up_pairs, **constants, TARGETS=shape.activation.inputs, SHRINKS=shrinks)


def gate_up_pairs(
    layer: LoraLayer, base: BaseWeights, routing: Routing, x: torch.Tensor, tile: GemvTile
) -> tuple[torch.Tensor, torch.Tensor]:
    """In float32: W x + bias for each routed pair, and what `by_pair.shrink_pairs` gives."""
    shape, pairs, outputs = layer.shape, routing.pairs, base.gate_up.shape[1]
    gate_up = x.new_empty((pairs, outputs), dtype=torch.float32)
    shrunk = gate_up.new_empty((pairs, 2, layer.max_gate_up_rank))
    shrinks = cdiv(min(layer.max_down_rank, 64), tile.rows)
    _gate_up_launch(shrinks, tile, shape, *_layout(layer, base, down=False))(
        pairs * (shape.activation.inputs * shrinks + cdiv(outputs, tile.rows)),
        *(x, base.gate_up, base.scales and base.scales.gate_up, base.gate_up_bias),
        *(routing.experts, routing.slots, gate_up, shrunk, pairs, layer.arena, layer.table),
    )
    return gate_up, shrunk


@functools.cache
def _down_launch(
    parts: int, tile: GemvTile, shape: LayerShape, scaling: Scaling | None, sizes: tuple[int, ...]
) -> Launch:
    constants, choices = _constants(tile, shape, scaling, sizes), next_power_of_2(shape.top_k)
    ranks = min(next_power_of_2(sizes[1]), max(16, 32 * tile.warps // choices))
    return Launch(_down_pairs, **constants, PARTS=parts, CHOICES=choices, RANKS=ranks)


def down_pairs(
    layer: LoraLayer,
    base: BaseWeights,
    routing: Routing,
    hidden: torch.Tensor,
    partials: torch.Tensor,
    out: torch.Tensor,
    tile: GemvTile,
) -> None:
    """out[t] = the sum, over the pairs of t, of weight (W hidden[p] + bias) + B shrunk[p]."""
    shape = layer.shape
    _down_launch(partials.shape[1], tile, shape, *_layout(layer, base, down=True))(
        routing.tokens * cdiv(shape.hidden, tile.rows),
        *(hidden, base.down, base.scales and base.scales.down, base.down_bias),
        *(routing.experts, routing.slots, None if shape.weight_on_input else routing.weights),
        *(partials, out, layer.arena, layer.table),
    )
