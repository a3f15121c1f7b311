"""The fused path's two GEMMs over sorted rows, with adapters as extra K steps."""

import functools
import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.launch.tiles import GemmTile
from moelora_kernels.moe.activation import activate, activation_arguments
from moelora_kernels.moe.expand import add_products, find_step, load_bs, load_shrunk
from moelora_kernels.moe.fp8 import Scaling, row_scales, scale_arguments
from moelora_kernels.moe.gain import load_gains
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows, LayerShape, LoraLayer, Routing
from moelora_kernels.moe.sort import DOWN_UNITS, GATE_UP_UNITS, SortedPairs, load_tile
from moelora_kernels.table import DOWN, GATE, UP, find_entry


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
def _base_product(
    x: tl.tensor,
    weights: tl.tensor,
    x_scales: tl.tensor,
    x_row_stride: tl.tensor,
    x_depth_stride: tl.tensor,
    weight_scales: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    source: tl.tensor,
    first_channel: tl.tensor,
    channel: tl.tensor,
    RUN: tl.constexpr,
    RUN_STRIDE: tl.constexpr,
    K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    SCALING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    X_TMA: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """x[source] weights[expert, channel]^T. `fp8.Scaling` describes SCALING.

    The channels lie in one run of RUN, or in two that start RUN_STRIDE apart.
    """
    BLOCK_M: tl.constexpr = source.shape[0]
    CHANNELS: tl.constexpr = channel.shape[0]
    k, source = tl.arange(0, BLOCK_K), source.to(tl.int64)
    input_offsets = source[:, None] * K + k[None, :]
    offsets = expert.to(tl.int64) * EXPERT_STRIDE + channel[:, None] * CHANNEL_STRIDE + k[None, :]
    if SCALING is not None:
        x_scales += source * x_row_stride
        weight_scales += expert * SCALING.expert_stride
        channel_scales = weight_scales + channel // SCALING.channels * SCALING.channel_stride
        # Where each half of the tile lies in one block, two scalars spare a multiplication.
        IN_HALVES: tl.constexpr = SCALING.channels % RUN == 0 and RUN_STRIDE % SCALING.channels == 0
        first_scales = weight_scales + first_channel // SCALING.channels * SCALING.channel_stride
    IN_BLOCKS: tl.constexpr = SCALING is not None and SCALING.x_depth < K
    total = tl.zeros((CHANNELS, BLOCK_M) if SWAP else (BLOCK_M, CHANNELS), tl.float32)
    for start in range(0, K, BLOCK_K):
        left = x.load([first_row, start]) if X_TMA else _load_depth(x + input_offsets, start, K)
        if TMA:
            right = weights.load([expert, 0, first_channel, start]).reshape(CHANNELS, BLOCK_K)
        else:
            right = _load_depth(weights + offsets, start, K)
        if IN_BLOCKS:
            product = tl.dot(right, left.T) if SWAP else tl.dot(left, right.T)
            by_row = tl.load(x_scales + start // SCALING.x_depth * x_depth_stride)
            block = start // SCALING.depth * SCALING.depth_stride
            if IN_HALVES:
                second = block + RUN_STRIDE // SCALING.channels * SCALING.channel_stride
                halves = tl.load(first_scales + block), tl.load(first_scales + second)
                by_channel = tl.where(tl.arange(0, CHANNELS) < RUN, halves[0], halves[1])
            else:
                by_channel = tl.load(channel_scales + block)
            if SWAP:
                total += product * (by_channel[:, None] * by_row[None, :])
            else:
                total += product * (by_row[:, None] * by_channel[None, :])
        elif SWAP:
            # Summed apart, so that each step waits for its dot. Else Triton refills the weights'
            # registers while the dot still reads them (triton-lang/triton#9433).
            total += tl.dot(right, left.T)
        else:
            total = tl.dot(left, right.T, total)
    result = total.T if SWAP else total
    if SCALING is not None and not IN_BLOCKS:
        result *= tl.load(x_scales)[:, None] * tl.load(channel_scales)[None, :]
    return result


@triton.jit(
    do_not_specialize=["tile_count", "x_row_stride", "x_depth_stride"],
    do_not_specialize_on_alignment=["x_scales", "weight_scales"],
)
def _gemm(
    x: tl.tensor,
    half_x: tl.tensor,
    weights: tl.tensor,
    x_scales: tl.tensor,
    x_row_stride: tl.tensor,
    x_depth_stride: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    router_weights: tl.tensor,
    shrunk: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    rounded_scales: tl.tensor,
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
    CHANNEL_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    SCALING: tl.constexpr,
    MAX_RANK: tl.constexpr,
    GAIN_SLOTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNITS: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    HEIGHTS: tl.constexpr,
    SWAP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [tokens, K] for gate and up, or [pairs, K] for down, to out [pairs, N].

    `rounded` gets the same in FP8, with scales [pairs, N / BLOCK_N].
    GAIN_SLOTS is the number of slots if any may have DoRA, and else 0.

    weights is [experts, N or 2 N, K]. Grid: tiles x blocks of BLOCK_N columns, in groups of tiles.
    """
    HAS_GATE: tl.constexpr = GATED and not IS_DOWN
    RUN: tl.constexpr = BLOCK_N * (2 if HAS_GATE and INTERLEAVED else 1)
    GROUP_PROGRAMS: tl.constexpr = GROUP * ((N + BLOCK_N - 1) // BLOCK_N)
    tile = tl.program_id(0) // GROUP_PROGRAMS * GROUP + tl.program_id(0) % GROUP
    if tile >= tile_count:
        return
    expert, first_row, end_row, first_unit, end_unit = load_tile(
        tiles, tile, DOWN_UNITS if IS_DOWN else GATE_UP_UNITS
    )
    first_column = tl.program_id(0) % GROUP_PROGRAMS // GROUP * BLOCK_N
    n = first_column + tl.arange(0, BLOCK_N)
    # A channel is a row of the weight. Gate and up go through one dot, which reads x once.
    # Lanes past an edge repeat the last channel or row, so that loads need no mask.
    if not HAS_GATE:
        first_channel, channel = first_column, tl.minimum(n, N - 1)
    elif INTERLEAVED:
        first_channel = 2 * first_column
        channel = tl.minimum(first_channel + tl.arange(0, 2 * BLOCK_N), 2 * N - 1)
    else:
        first_channel, lane = first_column, tl.arange(0, 2 * BLOCK_N)
        channel = lane // BLOCK_N * N + tl.minimum(first_column + lane % BLOCK_N, N - 1)

    # An expert's last tile is often mostly empty, so it may take a body of half the height.
    for halved in tl.static_range(HEIGHTS):
        count = end_row - first_row
        if (count <= BLOCK_M >> halved) & (count > (BLOCK_M // 2 if halved + 1 < HEIGHTS else 0)):
            row = first_row + tl.arange(0, BLOCK_M >> halved)
            safe_row = tl.minimum(row, end_row - 1)
            pair = tl.load(row_pairs + safe_row)
            row_slot = tl.load(row_slots + row, row < end_row, -2)
            product = _base_product(
                half_x if halved else x, weights, x_scales, x_row_stride, x_depth_stride,
                weight_scales, expert, first_row, safe_row if IS_DOWN else pair // TOP_K,
                first_channel, channel, RUN, N if channel.shape[0] > RUN else 0,
                K, EXPERT_STRIDE, CHANNEL_STRIDE, SCALING, BLOCK_K, TMA, TMA and IS_DOWN, SWAP,
            )  # fmt: skip
            if bias is not None:
                product += tl.load(bias + expert * BIAS_STRIDE + channel)[None, :]
            if not HAS_GATE:
                gate, total = product, product
            elif INTERLEAVED:
                gate, total = product.reshape(BLOCK_M >> halved, BLOCK_N, 2).split()
            else:
                gate, total = (
                    product.reshape(BLOCK_M >> halved, 2, BLOCK_N).permute(0, 2, 1).split()
                )

            if GAIN_SLOTS:
                present = (row_slot >= 0) & (row_slot < GAIN_SLOTS)
                entry = find_entry(table, row_slot, expert, DOWN if IS_DOWN else UP, SLOT_STRIDE)
                total *= load_gains(arena, entry, present, n, N, ALIGN)
                if HAS_GATE:
                    entry = find_entry(table, row_slot, expert, GATE, SLOT_STRIDE)
                    gate *= load_gains(arena, entry, present, n, N, ALIGN)

            await_previous(CHAINED)  # the shrink
            for unit in tl.range(first_unit, end_unit, UNITS, num_stages=1):
                step = find_step(
                    table, units, unit, end_unit, expert,
                    SLOT_STRIDE, ALIGN, N, IS_DOWN, HAS_GATE, UNITS,
                )  # fmt: skip
                ss = load_shrunk(shrunk, step, row, row_slot, MAX_RANK, HAS_GATE)
                bs = load_bs(arena, step, n, N, HAS_GATE)
                gate, total = add_products(gate, total, ss, bs, HAS_GATE)

            if not IS_DOWN:
                total = activate(gate, total, FUNCTION, GATED, LIMIT, ALPHA, BETA)
            elif router_weights is not None:
                total *= tl.load(router_weights + pair)[:, None]
            destination = (pair if IS_DOWN else row).to(tl.int64)
            inside = (row < end_row)[:, None] & (n < N)[None, :]
            at = destination[:, None] * N + n[None, :]
            tl.store(out + at, total, inside)
            if rounded is not None:
                scale = row_scales(total)
                tl.store(rounded + at, total * (1 / scale)[:, None], inside)
                own_scales = rounded_scales + row * (N // BLOCK_N) + first_column // BLOCK_N
                tl.store(own_scales, scale, row < end_row)


def _depth(tile: GemmTile, scaling: Scaling | None) -> int:
    """A step must lie within one block of scales."""
    return min(tile.depth, scaling.x_depth) if scaling else tile.depth


def _heights(tile_rows: int) -> int:
    return 2 if tile_rows == 128 else 1


@functools.cache
def _gemm_launch(
    tile: GemmTile,
    shape: LayerShape,
    scaling: Scaling | None,
    down: bool,
    sizes: tuple[int, int, int, int, int],
    strides: tuple[int, int, int, int],
) -> Launch:
    columns, inputs, max_rank, tile_rows, gain_slots = sizes
    slot_stride, expert_stride, channel_stride, bias_stride = strides
    return Launch(
        _gemm,
        **activation_arguments(shape.activation),
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        IS_DOWN=down,
        TOP_K=shape.top_k,
        N=columns,
        K=inputs,
        EXPERT_STRIDE=expert_stride,
        CHANNEL_STRIDE=channel_stride,
        BIAS_STRIDE=bias_stride,
        SCALING=scaling,
        MAX_RANK=max_rank,
        GAIN_SLOTS=gain_slots,
        INTERLEAVED=shape.activation.interleaved,
        BLOCK_M=tile_rows,
        BLOCK_N=tile.columns,
        BLOCK_K=_depth(tile, scaling),
        UNITS=tile.units,
        GROUP=tile.group,
        TMA=tile.tma,
        HEIGHTS=_heights(tile_rows),
        # FP8 tensor cores need 64 rows on the left, which a short tile has only in its weights.
        SWAP=scaling is not None and tile_rows < 64,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _new_rounded(
    base: BaseWeights, order: SortedPairs, hidden: torch.Tensor, tile: GemmTile
) -> Fp8Rows | None:
    """In decoding, the epilogue spares a launch by rounding each tile's columns as one group."""
    if base.scales is None or base.scales.block is None or order.tile_rows > 16:
        return None
    rows, width = hidden.shape
    if tile.columns < 64 or math.gcd(width, base.scales.block[1]) % tile.columns:
        return None
    scales = hidden.new_empty((rows, width // tile.columns), dtype=torch.float32)
    return Fp8Rows(hidden.new_empty(hidden.shape, dtype=base.down.dtype), scales, tile.columns)


def _launch_gemm(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor | Fp8Rows,
    router_weights: torch.Tensor | None,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    tile: GemmTile,
    *,
    down: bool,
) -> Fp8Rows | None:
    if tile.persistent:
        from moelora_kernels.moe.hopper import gemm  # older Tritons lack what it imports

        if gemm.serves(layer, base):
            return gemm.multiply(layer, base, order, x, router_weights, shrunk, out, down=down)
    weights, bias = (base.down, base.down_bias) if down else (base.gate_up, base.gate_up_bias)
    scales, scaling = scale_arguments(base, x, tile.depth, down=down)
    inputs = x.values if isinstance(x, Fp8Rows) else x
    columns, tile_count = out.shape[1], order.tiles.shape[0]
    rounded = None if down else _new_rounded(base, order, out, tile)
    operands: list[object] = [inputs, inputs, weights]
    if tile.tma:
        parts, depth = weights.shape[1] // columns, _depth(tile, scaling)
        halves = 1 if layer.shape.activation.interleaved else parts
        block = [1, halves, tile.columns * parts // halves, depth]
        operands[2] = TensorDescriptor.from_tensor(weights.unflatten(1, (halves, -1)), block)
        if down:
            operands[:2] = (
                TensorDescriptor.from_tensor(inputs, [order.tile_rows // share, depth])
                for share in (1, _heights(order.tile_rows))
            )
    sizes = (
        columns,
        weights.shape[2],
        shrunk.shape[2],
        order.tile_rows,
        layer.slots * layer.has_gains,
    )
    strides = layer.table.stride(0), *weights.stride()[:2], 0 if bias is None else bias.stride(0)
    _gemm_launch(tile, layer.shape, scaling, down, sizes, strides)(
        cdiv(tile_count, tile.group) * tile.group * cdiv(columns, tile.columns),
        *(*operands, *scales, bias, router_weights, shrunk, out),
        *((rounded.values, rounded.scales) if rounded else (None, None)),
        *(order.pairs, order.slots, order.tiles, order.units, tile_count, layer.arena, layer.table),
    )
    return rounded


def gate_up_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor | Fp8Rows,
    shrunk: torch.Tensor,
    hidden: torch.Tensor,
    tile: GemmTile,
) -> Fp8Rows | None:
    """hidden[row] = activation(W x + bias + B shrunk[row]), in sorted order.

    Returns the same rows in FP8, if the kernel has made them too.
    """
    return _launch_gemm(layer, base, order, x, None, shrunk, hidden, tile, down=False)


def down_rows(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    routing: Routing,
    hidden: torch.Tensor | Fp8Rows,
    shrunk: torch.Tensor,
    rows: torch.Tensor,
    tile: GemmTile,
) -> None:
    """rows[pair] = weight (W hidden[row] + bias + B shrunk[row]), back in pair order."""
    router = None if layer.shape.weight_on_input else routing.weights
    _launch_gemm(layer, base, order, hidden, router, shrunk, rows, tile, down=True)
