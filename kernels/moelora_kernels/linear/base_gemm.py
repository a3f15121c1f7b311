"""A linear layer's own GEMM for a small batch, as more programs of the shrink's launch.

The expand can then be chained to that launch, which it cannot be to a GEMM of the host's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import cdiv
from moelora_kernels.launch.tiles import BaseTile
from moelora_kernels.linear.layer import SCALE_BLOCK, LinearWeights
from moelora_kernels.table import load_rows

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


class BaseGemm(NamedTuple):
    outputs: int
    stride: int  # of the weights' rows
    scale_row_stride: int
    scale_depth_stride: int
    blocks: int  # of columns
    rows: int
    columns: int
    depth: int
    stages: int

    @classmethod
    def of(cls, weights: LinearWeights, tile: BaseTile) -> "BaseGemm":
        outputs, stride = weights.values.shape[0], weights.values.stride(0)
        by_row, by_depth = (0, 0) if weights.scales is None else weights.scales.stride()
        sizes = tile.rows, tile.columns, tile.depth, tile.stages
        return cls(outputs, stride, by_row, by_depth, cdiv(outputs, tile.columns), *sizes)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    K: tl.constexpr,
    BASE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [count, K] and weights [outputs, K] to one tile of out [count, outputs].

    On FP8, a K step is one block of `scales`, and of x_scales [count, blocks].
    """
    BLOCK_M: tl.constexpr = BASE.rows
    BLOCK_N: tl.constexpr = BASE.columns
    BLOCK_K: tl.constexpr = BASE.depth
    STAGES: tl.constexpr = BASE.stages
    token = tile // BASE.blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column, k = tile % BASE.blocks * BLOCK_N, tl.arange(0, BLOCK_K)
    n = first_column + tl.arange(0, BLOCK_N)
    rows, inside = n * BASE.stride, n < BASE.outputs
    # The weights are on the left, where tensor cores want many rows.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    await_previous(CHAINED)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        left = load_rows(weights, rows, inside, start + k, K)
        right = load_rows(x, token * ROW_STRIDE, token < count, start + k, K)
        if scales is None:
            total = tl.dot(left, right.T, total)
        else:
            tl.static_assert(BLOCK_K == _SCALE_BLOCK)
            step, block = start // BLOCK_K, first_column // _SCALE_BLOCK * BASE.scale_row_stride
            scale = tl.load(scales + block + step * BASE.scale_depth_stride)
            by_token = tl.load(x_scales + token * (K // BLOCK_K) + step, token < count, 0.0)
            total += tl.dot(left, right.T) * (scale * by_token)[None, :]
    if bias is not None:
        total += tl.load(bias + n, inside)[:, None]
    at = token[None, :] * BASE.outputs + n[:, None]
    tl.store(out + at, total, (token < count)[None, :] & inside[:, None])
