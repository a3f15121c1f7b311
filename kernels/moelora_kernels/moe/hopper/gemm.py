"""The kernel, which layers it serves, and its launch: one program for each SM."""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.moe.hopper.consumer import Epilogue, consume
from moelora_kernels.moe.hopper.producer import produce
from moelora_kernels.moe.hopper.ring import Sizes, new_ring
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows, LoraLayer
from moelora_kernels.moe.sort import SortedPairs

_ROW_BYTES = 128
_CACHED_BYTES = 24 * 2**20  # of an expert's matrix; a larger one leaves L2 before its next tile


@gluon.jit(
    do_not_specialize=["tile_count", "x_row_stride", "x_depth_stride"],
    do_not_specialize_on_alignment=["x_scales", "weight_scales"],
)
def _gemm_persistent(
    x: gl.tensor,
    weights: gl.tensor,
    x_scales: gl.tensor,
    x_row_stride: gl.tensor,
    x_depth_stride: gl.tensor,
    weight_scales: gl.tensor,
    router_weights: gl.tensor,
    shrunk: gl.tensor,
    out: gl.tensor,
    rounded: gl.tensor,
    rounded_scales: gl.tensor,
    row_pairs: gl.tensor,
    row_slots: gl.tensor,
    tiles: gl.tensor,
    units: gl.tensor,
    counter: gl.tensor,
    tile_count: gl.tensor,
    arena: gl.tensor,
    table: gl.tensor,
    S: gl.constexpr,
    E: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    """As `fused._gemm`, with weights as one matrix. On FP8 it also fills rounded [pairs, N].

    Grid: SMs, which take tiles x blocks of columns from `counter`.
    """
    ring = new_ring(weights.dtype, S.BLOCK_K)
    operands = x, weights, shrunk, row_pairs, row_slots, tiles, units, arena, table
    scales = x_scales, x_row_stride, x_depth_stride, weight_scales, router_weights
    outputs = out, rounded, rounded_scales
    gl.warp_specialize(
        [
            (consume, (ring, operands, scales, outputs, gl.constexpr(0), S, E)),
            (consume, (ring, operands, scales, outputs, gl.constexpr(1), S, E)),
            (produce, (ring, operands, counter, tile_count, S, CHAINED)),
        ],
        [4, 4],
        [224, 56] if S.IS_FP8 else [200, 104],  # registers; the first consumer gets the rest
    )


def serves(layer: LoraLayer, base: BaseWeights) -> bool:
    """Gated experts with no bias or DoRA, in 16 bits or in FP8 with blocks of 128 by 128."""
    shape, scales, matrices = layer.shape, base.scales, [base.gate_up, base.down]
    if scales is not None:
        if scales.block != (128, 128) or shape.activation.interleaved:
            return False
        matrices += [scales.gate_up, scales.down]
    depth = _ROW_BYTES // base.down.itemsize
    return (
        shape.activation.gated
        and not layer.has_gains
        and base.gate_up_bias is base.down_bias is None
        and shape.hidden % depth == shape.width % depth == 0
        and layer.arena.dtype == shape.dtype
        and all(matrix.is_contiguous() for matrix in matrices)
    )


@functools.cache
def _launch(sizes: Sizes, epilogue: Epilogue) -> Launch:
    return Launch(_gemm_persistent, S=sizes, E=epilogue, num_warps=4, maxnreg=168)


@functools.cache
def _programs(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def multiply(
    layer: LoraLayer,
    base: BaseWeights,
    order: SortedPairs,
    x: torch.Tensor | Fp8Rows,
    router_weights: torch.Tensor | None,
    shrunk: torch.Tensor,
    out: torch.Tensor,
    *,
    down: bool,
) -> Fp8Rows | None:
    """On FP8 weights, gate and up also return their output in FP8."""
    shape, weights, activation = (
        layer.shape,
        base.down if down else base.gate_up,
        layer.shape.activation,
    )
    depth, columns = _ROW_BYTES // weights.itemsize, 256 if down else 128
    sizes = Sizes(
        N=out.shape[1],
        K=weights.shape[2],
        BLOCK_K=depth,
        IS_FP8=base.scales is not None,
        IS_DOWN=down,
        INTERLEAVED=activation.interleaved and not down,
        BLOCK_N=columns,
        BLOCKS=cdiv(out.shape[1], columns),
        GROUP=8 if weights.stride(0) * weights.itemsize > _CACHED_BYTES else 1,
        UNITS=4 if down else 2,
        TOP_K=shape.top_k,
        MAX_RANK=shrunk.shape[2],
        SLOT_STRIDE=layer.table.stride(0),
    )
    is_weighted = router_weights is not None
    epilogue = Epilogue(
        activation.function, activation.limit, activation.alpha, activation.beta, is_weighted
    )
    # Warp groups cannot be handed None, so `out` stands for each tensor that is not used.
    inputs, scales, rounded = x.values if isinstance(x, Fp8Rows) else x, (out, 0, 0, out), None
    if isinstance(x, Fp8Rows) and base.scales is not None:
        by_row, by_depth = x.scales.stride()
        scales = x.scales, by_row, by_depth, base.scales.down if down else base.scales.gate_up
        if not down:
            values = out.new_empty(out.shape, dtype=inputs.dtype)
            rounded = Fp8Rows(values, x.scales.new_empty((out.shape[0], sizes.BLOCKS)))
    layout = gl.NVMMASharedLayout(_ROW_BYTES, 8 * weights.itemsize, rank=2)
    matrix = weights.view(-1, sizes.K * (2 if sizes.INTERLEAVED else 1))
    _launch(sizes, epilogue)(
        _programs(out.device),
        TensorDescriptor.from_tensor(inputs, [128, depth], layout) if down else inputs,
        TensorDescriptor.from_tensor(matrix, [128, depth], layout),
        *(*scales, router_weights if is_weighted else out, shrunk, out),
        *((rounded.values, rounded.scales) if rounded else (out, out)),
        *(order.pairs, order.slots, order.tiles, order.units, order.counter),
        *(order.tiles.shape[0], layer.arena, layer.table),
    )
    return rounded
