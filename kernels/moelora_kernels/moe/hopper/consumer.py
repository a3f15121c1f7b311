"""The two warp groups that multiply an item's stages, and store its output."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moelora_kernels.moe.activation import activate
from moelora_kernels.moe.fp8 import row_scales
from moelora_kernels.moe.hopper.ring import (
    HALF,
    ONE_VALUE,
    STAGES,
    await_full,
    lines,
    release,
    view,
)
from moelora_kernels.moe.sort import DOWN_UNITS, GATE_UP_UNITS, load_tile

_HALF_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WHOLE_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_FP8_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


class Epilogue(NamedTuple):
    FUNCTION: str
    LIMIT: float | None
    ALPHA: float
    BETA: float
    WEIGHTED: bool  # by the router


@gluon.jit
def _next_item(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    return gl.max(ring[2].index(await_full(ring, step)).load(ONE_VALUE), 0)


@gluon.jit
def _inputs(ring: gl.tuple, step: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    stage = await_full(ring, step)
    if not S.IS_DOWN:  # gathered rows do not come by TMA
        hopper.fence_async_shared()
    return stage, view(ring[0], ring[0].dtype, 64, S.BLOCK_K).index(2 * stage + GROUP)


@gluon.jit
def _plain_product(
    ring: gl.tuple, step: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Both halves in one tensor. Cutting it before the last dot would make ptxas serialise all."""
    total = gl.zeros([64, 2 * HALF], gl.float32, _WHOLE_LAYOUT)
    for index in range(S.K // S.BLOCK_K):
        stage, left = _inputs(ring, step + index, GROUP, S)
        right = view(ring[1], ring[1].dtype, 2 * HALF, S.BLOCK_K).index(stage).permute([1, 0])
        pending = hopper.warpgroup_mma(left, right, total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, deps=[pending])
        mbarrier.arrive(ring[4].index((stage + STAGES - 1) % STAGES), pred=index > 0)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    release(ring, step + S.K // S.BLOCK_K - 1)
    return (total,)


@gluon.jit
def _scaled_product(
    ring: gl.tuple,
    step: gl.tensor,
    x_scales: gl.tensor,
    x_stride: gl.tensor,
    half_scales: gl.tuple,
    GROUP: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    """The two halves. In each K step, each row and each half has a scale."""
    STEPS: gl.constexpr = S.K // S.BLOCK_K
    first = gl.zeros([64, HALF], gl.float32, _FP8_LAYOUT)
    second, part = first, first
    x_scales = gl.convert_layout(x_scales, gl.SliceLayout(1, _FP8_LAYOUT))
    by_row, by_first, by_second = (
        gl.load(x_scales),
        gl.load(half_scales[0]),
        gl.load(half_scales[1]),
    )
    for index in range(STEPS):
        first_scale, second_scale = by_row * by_first, by_row * by_second
        ahead = gl.minimum(index + 1, STEPS - 1)
        by_row = gl.load(x_scales + ahead * x_stride)
        by_first, by_second = gl.load(half_scales[0] + ahead), gl.load(half_scales[1] + ahead)
        stage, left = _inputs(ring, step + index, GROUP, S)
        right = ring[1].index(2 * stage).permute([1, 0])
        part = hopper.warpgroup_mma(left, right, part, use_acc=False)
        first += part * first_scale[:, None]
        right = ring[1].index(2 * stage + 1).permute([1, 0])
        part = hopper.warpgroup_mma(left, right, part, use_acc=False)
        release(ring, stage)
        second += part * second_scale[:, None]
    return gl.convert_layout(first, _HALF_LAYOUT), gl.convert_layout(second, _HALF_LAYOUT)


@gluon.jit
def _add_adapters(
    ring: gl.tuple, step: gl.tensor, totals: gl.tuple, dtype: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    stage = await_full(ring, step)
    hopper.fence_async_shared()
    shrunk = view(ring[0], dtype, 64, 64).index(2 * stage + GROUP)
    bs = view(ring[1], dtype, 64, totals[0].shape[1])
    if len(totals) == 1:
        totals = (hopper.warpgroup_mma(shrunk, bs.index(stage), totals[0]),)
    else:
        first = hopper.warpgroup_mma(shrunk, bs.index(2 * stage), totals[0])
        totals = first, hopper.warpgroup_mma(shrunk, bs.index(2 * stage + 1), totals[1])
    release(ring, stage)
    return totals


@gluon.jit
def _halves(totals: gl.tuple) -> gl.tuple:
    if len(totals) == 1:
        first, second = totals[0].reshape([64, 2, HALF]).permute([0, 2, 1]).split()
        totals = gl.convert_layout(first, _HALF_LAYOUT), gl.convert_layout(second, _HALF_LAYOUT)
    return totals


@gluon.jit
def _store(
    out: gl.tensor, values: gl.tensor, rows: gl.tensor, first_column: gl.tensor, N: gl.constexpr
) -> None:
    """Leaves out the values whose row is -1."""
    OUT: gl.constexpr = lines(128 // out.dtype.element_ty.primitive_bitwidth)
    values = gl.convert_layout(values.to(out.dtype.element_ty), OUT)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, OUT))
    n = first_column + gl.arange(0, HALF, gl.SliceLayout(0, OUT))
    inside = (rows >= 0)[:, None] & (n < N)[None, :]
    gl.store(out + rows.to(gl.int64)[:, None] * N + n[None, :], values, inside)


@gluon.jit
def consume(
    ring: gl.tuple,
    operands: gl.tuple,
    scales: gl.tuple,
    outputs: gl.tuple,
    GROUP: gl.constexpr,
    S: gl.constexpr,
    E: gl.constexpr,
) -> None:
    _, _, shrunk, row_pairs, _, tiles, _, _, _ = operands
    x_scales, x_row_stride, x_depth_stride, weight_scales, router_weights = scales
    out, rounded, rounded_scales = outputs
    STEPS: gl.constexpr = S.K // S.BLOCK_K
    step = 0
    item = _next_item(ring, step)
    while item >= 0:
        expert, first_row, end_row, first_unit, end_unit = load_tile(
            tiles, item // S.BLOCKS, DOWN_UNITS if S.IS_DOWN else GATE_UP_UNITS
        )
        end_step = step + STEPS + gl.cdiv(end_unit - first_unit, S.UNITS)
        if first_row + 64 * GROUP >= end_row:  # the other group has all the rows
            for skipped in range(step, end_step):
                release(ring, await_full(ring, skipped))
        else:
            column = item % S.BLOCKS * S.BLOCK_N
            row = first_row + 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, _HALF_LAYOUT))
            safe_row = gl.minimum(row, end_row - 1)
            pair = gl.load(row_pairs + safe_row)
            if S.IS_FP8:
                HALVES: gl.constexpr = S.N // HALF
                at = expert * (HALVES if S.IS_DOWN else 2 * HALVES) + column // HALF
                beside = at + ((column + HALF < S.N).to(gl.int32) if S.IS_DOWN else HALVES)
                halves = weight_scales + at * STEPS, weight_scales + beside * STEPS
                own = x_scales + (safe_row if S.IS_DOWN else pair // S.TOP_K) * x_row_stride
                totals = _scaled_product(ring, step, own, x_depth_stride, halves, GROUP, S)
            else:
                totals = _plain_product(ring, step, GROUP, S)
            if E.WEIGHTED:
                weight = gl.load(router_weights + pair)[:, None]
            for later in range(step + STEPS, end_step):
                totals = _add_adapters(ring, later, totals, shrunk.dtype.element_ty, GROUP)
            first, second = _halves(totals)

            rows = gl.where(row < end_row, pair if S.IS_DOWN else row, -1)
            if S.IS_DOWN:
                if E.WEIGHTED:
                    first, second = first * weight, second * weight
                _store(out, first, rows, column, S.N)
                _store(out, second, rows, column + HALF, S.N)
            else:
                hidden = activate(
                    first, second, gl.constexpr(E.FUNCTION), True, E.LIMIT, E.ALPHA, E.BETA
                )
                _store(out, hidden, rows, column, S.N)
                if S.IS_FP8:
                    scale = row_scales(hidden)
                    _store(rounded, hidden * (1 / scale)[:, None], rows, column, S.N)
                    gl.store(rounded_scales + row * S.BLOCKS + column // HALF, scale, rows >= 0)
        step = end_step
        item = _next_item(ring, step)
