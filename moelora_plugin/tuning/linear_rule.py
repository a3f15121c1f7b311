"""Tiles for a linear layer, derived from its shape. The constants come from sweeps on an H100."""

import functools
from dataclasses import replace

from triton import cdiv, next_power_of_2

from moelora_kernels.launch.tiles import ExpandTile, LinearPlan, ShrinkTile, block_size
from moelora_kernels.linear.layer import LinearLora, LinearShape

# A plan serves the batches above the previous size, up to its own. The last serves all larger.
BATCH_SIZES = (128, 2048, 8192)


@functools.cache
def _plan(shape: LinearShape, max_rank: int, size: int) -> LinearPlan:
    units = block_size(64, 16 * len(shape.outputs)) // 16
    depth = block_size(256 // shape.dtype.itemsize, shape.inputs)
    # Few tokens make few tiles, so the input is split to give the GPU enough programs.
    splits = 1 if size == BATCH_SIZES[-1] else min(4, next_power_of_2(cdiv(shape.inputs, 512)))
    is_small = size == BATCH_SIZES[0]
    programs = min(4, cdiv(max_rank, 16)) if is_small else 1
    return LinearPlan(
        ShrinkTile(units, programs, depth, stages=3, rows=16 if is_small else 32),
        splits,
        ExpandTile(16, block_size(128 if is_small else 256, max(shape.outputs))),
        overlap=is_small,
    )


def linear_plan(layer: LinearLora, tokens: int) -> LinearPlan:
    size = next((size for size in BATCH_SIZES if tokens <= size), BATCH_SIZES[-1])
    return _plan(layer.shape, layer.max_rank, size)


def invariant_plans(layer: LinearLora) -> list[LinearPlan]:
    """For each of the batch sizes, with the same tiles and so the same bits."""
    tiles = linear_plan(layer, BATCH_SIZES[1])
    return [replace(tiles, overlap=linear_plan(layer, size).overlap) for size in BATCH_SIZES]
