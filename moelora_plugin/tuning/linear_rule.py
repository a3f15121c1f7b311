"""Tiles for a linear layer, derived from its shape. The constants come from sweeps on Hopper."""

import functools
from dataclasses import replace

from triton import cdiv, next_power_of_2

from moelora_kernels.launch.tiles import BaseTile, ExpandTile, LinearPlan, ShrinkTile, block_size
from moelora_kernels.linear.layer import LinearLora, LinearShape
from moelora_plugin.tuning.query import Card

# A plan serves the batches above the previous size, up to its own. The last serves all larger.
BATCH_SIZES = (128, 512, 2048, 8192)
OWN_GEMM_SIZES = (16, 32, 64, 128)
# For each of those, the most weights on which our GEMM beats the host's with a shrink beside it.
_MOST_WEIGHTS = (40_000_000, 12_000_000, 12_000_000, 12_000_000)
_MOST_FP8_WEIGHTS = (40_000_000, 12_000_000, 2_000_000, 1_000_000)
_SMS = 132


def _by_slice(shape: LinearShape, max_rank: int) -> tuple[int, int]:
    """The units and the programs of a shrink in which each slice has programs of its own."""
    return min(2, cdiv(max_rank, 16)), len(shape.outputs) * min(2, cdiv(max_rank, 32))


@functools.cache
def _plan(shape: LinearShape, max_rank: int, size: int) -> LinearPlan:
    depth = block_size(256 // shape.dtype.itemsize, shape.inputs)
    all_slices = block_size(64, 16 * len(shape.outputs)) // 16
    expand = ExpandTile(16, block_size(256, max(shape.outputs)))

    def splits(columns: int) -> int:
        """Few tokens make few tiles, so the input is split to give the GPU enough programs."""
        return min(4, next_power_of_2(cdiv(shape.inputs, columns)))

    if size <= 128:
        shrink = ShrinkTile(all_slices, min(4, cdiv(max_rank, 16)), depth, stages=3, rows=16)
        expand = ExpandTile(16, block_size(128, max(shape.outputs)))
        return LinearPlan(shrink, splits(512), expand, overlap=True)
    shrink = ShrinkTile(*_by_slice(shape, max_rank), depth, rows=32)
    if size <= 512:
        return LinearPlan(replace(shrink, rows=16), splits(512), expand, overlap=False)
    if size <= 2048:
        if shape.inputs > 4096:  # too long to read once for each slice
            shrink = ShrinkTile(all_slices, 1, depth, stages=3, rows=32)
        return LinearPlan(shrink, splits(1024), expand, overlap=False)
    return LinearPlan(shrink, 1, expand, overlap=True)


def linear_plan(layer: LinearLora, tokens: int, is_fp8: bool = False) -> LinearPlan:
    size = next((size for size in BATCH_SIZES if tokens <= size), BATCH_SIZES[-1])
    if is_fp8 and size > BATCH_SIZES[0]:  # its GEMM leaves room for a whole shrink beside it
        size = BATCH_SIZES[-1]
    return _plan(layer.shape, layer.max_rank, size)


@functools.cache
def _own_gemm_plan(shape: LinearShape, max_rank: int, size: int, is_fp8: bool) -> LinearPlan:
    outputs = sum(shape.outputs)
    blocks = cdiv(outputs, 64)
    # The shortest tile that leaves an SM for each program.
    rows = next((rows for rows in (16, 32) if size // rows * blocks <= _SMS), min(size, 64))
    if size // rows * blocks < _SMS // 3:  # few programs, so each needs more bytes in flight
        base = BaseTile(rows, 32, 128, 8) if is_fp8 else BaseTile(rows, 32, 256, 4)
    else:
        base = BaseTile(rows, 64, 64 if rows == 64 and outputs > 4096 and not is_fp8 else 128, 6)
    if not is_fp8:
        base = replace(base, depth=block_size(base.depth, shape.inputs))
    return LinearPlan(
        ShrinkTile(*_by_slice(shape, max_rank), block_size(256, shape.inputs), stages=3, rows=16),
        min(4, next_power_of_2(cdiv(shape.inputs, 1024))),
        _plan(shape, max_rank, BATCH_SIZES[0]).expand,
        overlap=False,
        base=base,
    )


def own_gemm_plans(layer: LinearLora, is_fp8: bool) -> list[LinearPlan]:
    """For as many of `OWN_GEMM_SIZES` as our GEMM is faster at. It was timed only on Hopper."""
    shape, limits = layer.shape, _MOST_FP8_WEIGHTS if is_fp8 else _MOST_WEIGHTS
    if shape.dtype.itemsize != 2 or not Card.of(layer.arena.device).is_hopper:
        return []
    return [
        _own_gemm_plan(shape, layer.max_rank, size, is_fp8)
        for size, most in zip(OWN_GEMM_SIZES, limits, strict=True)
        if shape.inputs * sum(shape.outputs) <= most
    ]


def fixed_plan(layer: LinearLora) -> LinearPlan:
    """For any number of rows, so that a row's bits do not depend on its batch."""
    return linear_plan(layer, 2048)


def invariant_plans(layer: LinearLora) -> list[LinearPlan]:
    """For each of the batch sizes, with the same tiles and so the same bits."""
    tiles = fixed_plan(layer)
    return [replace(tiles, overlap=linear_plan(layer, size).overlap) for size in BATCH_SIZES]
