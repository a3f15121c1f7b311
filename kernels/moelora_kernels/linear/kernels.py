"""The shrink and the expand of a linear layer.

A tile holds tokens of one slot. The host has grouped them, once for all layers, and each program
finds its tile from the groups' bounds. Sums along the input are kept apart until the expand, so
nothing is zeroed first and no atomics are needed.
"""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.launch.tiles import ExpandTile, LinearPlan, ShrinkTile
from moelora_kernels.linear.base_gemm import BaseGemm, multiply_tile
from moelora_kernels.linear.layer import (
    SCALE_BLOCK,
    WITHOUT_BASE,
    LinearLora,
    LinearShape,
    LinearWeights,
    TokenGroups,
)
from moelora_kernels.moe.fp8 import quantise_rows
from moelora_kernels.moe.sort import UNIT
from moelora_kernels.table import A, B, find_entry, load_offset, load_rank, load_rows, load_scale

_WITHOUT_BASE = tl.constexpr(WITHOUT_BASE)


@triton.jit
def find_tile(
    bounds: tl.tensor,
    tile: tl.tensor,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The slot, and the first and end place in the list of tokens. All 0 past the last tile."""
    key = tl.arange(0, KEYS)
    first, end = tl.load(bounds + key, key < SLOTS, 0), tl.load(bounds + key + 1, key < SLOTS, 0)
    tiles = tl.cdiv(end - first, BLOCK_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    # One sum for all three: sums across warps are slow.
    packed = (key.to(tl.int64) << 48) | (first + within * BLOCK_M).to(tl.int64) << 24 | end
    packed = tl.sum(tl.where(mine, packed, 0))
    slot, first_place, end_place = packed >> 48, (packed >> 24) & 0xFFFFFF, packed & 0xFFFFFF
    return slot.to(tl.int32), first_place.to(tl.int32), end_place.to(tl.int32)


@triton.jit
def _load_rows_of(
    tokens: tl.tensor, mask: tl.tensor, count: tl.tensor, SHARE: tl.constexpr
) -> tl.tensor:
    """Each token's row in this share of the batch, or one past the last."""
    if SHARE == 0:
        row = tl.load(tokens, mask, count)
    else:
        row = tl.load(tokens, mask, -1) - SHARE * count
        row = tl.where(row < 0, count, row)
    return row.to(tl.int64)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["scales"])
def _shrink_tokens(
    x: tl.tensor,
    shrunk: tl.tensor,
    base_x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    bounds: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    SHARE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    BASE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [count, K] to shrunk [count, SPLITS, SLICES, MAX_RANK]; with weights, also to out.

    Grid: tiles of BLOCK_M tokens x SPLITS of K x PROGRAMS, which share out the ranks. Then BASE's.
    `base_x` is x as the weights take it.
    """
    if weights is not None:
        tile = tl.program_id(0) - (tl.num_programs(0) - tl.cdiv(count, BASE.rows) * BASE.blocks)
        if tile >= 0:
            multiply_tile(
                base_x,
                x_scales,
                weights,
                scales,
                bias,
                out,
                count,
                tile,
                ROW_STRIDE,
                K,
                BASE,
                CHAINED,
            )
            return
    await_previous(CHAINED)
    program, split = tl.program_id(0) % PROGRAMS, tl.program_id(0) // PROGRAMS % SPLITS
    slot, first, end = find_tile(
        bounds, tl.program_id(0) // (PROGRAMS * SPLITS), SLOTS, KEYS, BLOCK_M
    )
    if first >= end:
        return
    place = first + tl.arange(0, BLOCK_M)
    token = _load_rows_of(tokens + place, place < end, count, SHARE)
    lane, k = tl.arange(0, UNITS * UNIT), tl.arange(0, BLOCK_K)
    SPAN: tl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    lanes = 0  # every slice's ranks, one after the other
    for part in tl.static_range(SLICES):
        lanes += load_rank(find_entry(table, slot, 0, part, SLOT_STRIDE), True)
    for first_lane in range(program * UNITS * UNIT, lanes, PROGRAMS * UNITS * UNIT):
        r = first_lane + lane
        owner = tl.zeros(r.shape, tl.int32)
        for part in tl.static_range(SLICES - 1):
            rank = load_rank(find_entry(table, slot, 0, part, SLOT_STRIDE), True)
            is_later = (owner == part) & (r >= rank)
            owner, r = owner + is_later.to(tl.int32), tl.where(is_later, r - rank, r)
        live = first_lane + lane < lanes
        entry = find_entry(table, slot, 0, owner, SLOT_STRIDE)
        a_rows = load_offset(entry, live, A, ALIGN) + r.to(tl.int64) * K
        scale = load_scale(entry, live)
        total = tl.zeros((BLOCK_M, UNITS * UNIT), tl.float32)
        last = tl.minimum(split * SPAN + SPAN, K)
        for start in tl.range(split * SPAN, last, BLOCK_K, num_stages=STAGES):
            a = load_rows(arena, a_rows, live, start + k, K).to(x.dtype.element_ty)
            rows = load_rows(x, token * ROW_STRIDE, token < count, start + k, K)
            total = tl.dot(rows, a.T, total, input_precision="ieee")
        at = (token * SPLITS + split)[:, None] * (SLICES * MAX_RANK)
        at += (owner * MAX_RANK + r)[None, :]
        tl.store(shrunk + at, total * scale[None, :], (token < count)[:, None] & live[None, :])


def _layout(shape: LinearShape, *sizes: int) -> dict[str, int]:
    slots, slot_stride, row_stride, splits, max_rank, share = sizes
    return {
        "SHARE": share,
        "SLOT_STRIDE": slot_stride,
        "ALIGN": shape.alignment,
        "SLOTS": slots,
        "KEYS": triton.next_power_of_2(slots),
        "ROW_STRIDE": row_stride,
        "SLICES": len(shape.outputs),
        "SPLITS": splits,
        "MAX_RANK": max_rank,
    }


def _sizes(
    layer: LinearLora, groups: TokenGroups, rows: torch.Tensor, shrunk: torch.Tensor
) -> tuple[int, ...]:
    """What `_layout` takes after the shape."""
    _, splits, _, max_rank = shrunk.shape
    return layer.slots, layer.table.stride(0), rows.stride(0), splits, max_rank, groups.share[0]


def most_tiles(layer: LinearLora, groups: TokenGroups, count: int, rows: int) -> int:
    tokens = count * groups.share[1]
    return min(tokens, tokens // rows + layer.slots)


@functools.cache
def _shrink_launch(
    tile: ShrinkTile, base: BaseGemm | None, shape: LinearShape, *sizes: int
) -> Launch:
    return Launch(
        _shrink_tokens,
        **_layout(shape, *sizes),
        K=shape.inputs,
        PROGRAMS=tile.programs,
        BLOCK_M=tile.rows,
        UNITS=tile.units,
        BLOCK_K=tile.depth,
        BASE=base,
        num_warps=tile.warps,
        STAGES=tile.stages,
    )


def shrink_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    shrunk: torch.Tensor,
    plan: LinearPlan,
    base: BaseGemm | None = None,
    operands: tuple[torch.Tensor | None, ...] = (None,) * 6,
) -> None:
    """shrunk[t, :, slice, :rank] sums to scale A x[t]. Nothing else of it is written."""
    tile, count = plan.shrink, x.shape[0]
    programs = most_tiles(layer, groups, count, tile.rows) * plan.splits * tile.programs
    programs += cdiv(count, base.rows) * base.blocks if base else 0
    launch = _shrink_launch(tile, base, layer.shape, *_sizes(layer, groups, x, shrunk))
    pool = groups.tokens, groups.bounds, layer.arena, layer.table
    launch(programs, x, shrunk, *operands, count, *pool)


def multiply_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    weights: LinearWeights,
    bias: torch.Tensor | None,
    shrunk: torch.Tensor,
    plan: LinearPlan,
) -> torch.Tensor:
    """As `shrink_tokens`, and returns x weights^T + bias. `x` is contiguous."""
    assert plan.base
    base = BaseGemm.of(weights, plan.base)
    out = x.new_empty((x.shape[0], base.outputs))
    rounded = None if weights.scales is None else quantise_rows(x, SCALE_BLOCK)
    inputs = (rounded.values, rounded.scales) if rounded else (x, None)
    operands = *inputs, weights.values, weights.scales, bias, out
    shrink_tokens(layer, groups, x, shrunk, plan, base, operands)
    return out


@triton.jit
def _load_splits(
    own: tl.tensor,
    live: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """[splits, tokens, ranks] in one load: Triton would wait for each of several in turn."""
    split = tl.arange(0, SPLITS)[:, None, None]
    mask = (live[:, None] & (r < rank)[None, :])[None, :, :]
    return tl.load((own[:, None] + r[None, :])[None, :, :] + split * STRIDE, mask, 0.0)


@triton.jit(do_not_specialize=["count"])
def _expand_tokens(
    shrunk: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    bounds: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    SHARE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCKS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Adds B times the sum of shrunk's splits to out [count, sum of OUTPUTS], then the vectors.

    Grid: tiles of BLOCK_M tokens x BLOCKS of BLOCK_N columns.
    """
    RANKS: tl.constexpr = UNIT if MAX_RANK == UNIT else 2 * UNIT  # in one step
    slot, first, end = find_tile(bounds, tl.program_id(0) // BLOCKS, SLOTS, KEYS, BLOCK_M)
    block, part, start, size = tl.program_id(0) % BLOCKS, 0, 0, OUTPUTS[0]
    for earlier in tl.static_range(SLICES - 1):
        blocks = (OUTPUTS[earlier] + BLOCK_N - 1) // BLOCK_N
        is_later = (part == earlier) & (block >= blocks)
        block -= tl.where(is_later, blocks, 0)
        start += tl.where(is_later, OUTPUTS[earlier], 0)
        size = tl.where(is_later, OUTPUTS[earlier + 1], size)
        part += is_later.to(tl.int32)
    start, size = start // ALIGN * ALIGN, size // ALIGN * ALIGN  # as in `load_offset`

    place = first + tl.arange(0, BLOCK_M)
    token = _load_rows_of(tokens + place, place < end, count, SHARE)
    entry = find_entry(table, slot, 0, part, SLOT_STRIDE)
    b_at, rank = load_offset(entry, first < end, B, ALIGN), load_rank(entry, first < end)
    vectors = find_entry(table, slot, 0, SLICES + part, SLOT_STRIDE)
    use = load_rank(vectors, first < end)
    if rank + use == 0:
        if tl.program_id(0) == 0:  # or the next kernel could start before the GEMM has ended
            await_previous(CHAINED)
        return
    n, r = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, RANKS)
    live, inside = token < count, (n < size)[None, :]
    outputs = out + token[:, None] * ROW_STRIDE + start + n[None, :]
    b_rows = arena + b_at + r[:, None] * size + n[None, :]
    own = shrunk + (token * (SPLITS * SLICES) + part) * MAX_RANK
    b = tl.load(b_rows, (r < rank)[:, None] & inside, 0.0).to(out.dtype.element_ty)
    await_previous(CHAINED)
    # The first step stands outside the loop, so that all its loads are in flight at once.
    s = _load_splits(own, live, r, rank, SPLITS, SLICES * MAX_RANK)
    base = tl.load(outputs, live[:, None] & inside, 0.0)
    total = tl.dot(tl.sum(s, 0).to(b.dtype), b, input_precision="ieee")
    if MAX_RANK > RANKS:
        for later in tl.range(RANKS, rank, RANKS, num_stages=1):
            s = _load_splits(own, live, later + r, rank, SPLITS, SLICES * MAX_RANK)
            present = (later + r < rank)[:, None] & inside
            b = tl.load(b_rows + later * size, present, 0.0).to(b.dtype)
            total = tl.dot(tl.sum(s, 0).to(b.dtype), b, total, input_precision="ieee")
    total += tl.where(use == _WITHOUT_BASE, 0.0, base.to(tl.float32))
    if use != 0:
        gain = tl.load(arena + load_offset(vectors, True, A, ALIGN) + n[None, :], inside, 0.0)
        bias = tl.load(arena + load_offset(vectors, True, B, ALIGN) + n[None, :], inside, 0.0)
        total += total * gain.to(tl.float32) + bias.to(tl.float32)
    tl.store(outputs, total, live[:, None] & inside)


def _column_blocks(shape: LinearShape, tile: ExpandTile) -> int:
    return sum(cdiv(size, tile.columns) for size in shape.outputs)


@functools.cache
def _expand_launch(tile: ExpandTile, shape: LinearShape, *sizes: int) -> Launch:
    return Launch(
        _expand_tokens,
        **_layout(shape, *sizes),
        OUTPUTS=shape.outputs,
        BLOCKS=_column_blocks(shape, tile),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        num_warps=tile.warps,
    )


def expand_tokens(
    layer: LinearLora,
    groups: TokenGroups,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    plan: LinearPlan,
) -> None:
    """out[t, slice] += B sum(shrunk[t, :, slice]), in one pass over the slices that are adapted."""
    tile, count = plan.expand, out.shape[0]
    programs = most_tiles(layer, groups, count, tile.rows) * _column_blocks(layer.shape, tile)
    launch = _expand_launch(tile, layer.shape, *_sizes(layer, groups, out, shrunk))
    launch(programs, shrunk, out, count, groups.tokens, groups.bounds, layer.arena, layer.table)
