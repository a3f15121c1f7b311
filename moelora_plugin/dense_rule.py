"""Tiles for a linear layer, derived from its shape. The constants come from sweeps on an H100."""

import functools

from triton import cdiv

from moelora_kernels.dense_layer import DenseShape
from moelora_kernels.tiles import DensePlan, ExpandTile, ShrinkTile, block_size

# A plan serves the batches above the previous size, up to its own. The last serves all larger.
BATCH_SIZES = (128, 1024, 8192)


@functools.cache
def _plan(shape: DenseShape, size: int) -> DensePlan:
    units = min(4, block_size(64, 16 * len(shape.outputs)) // 16)
    depth = block_size(256 // shape.dtype.itemsize, shape.inputs)
    if size == BATCH_SIZES[0]:
        splits, rows, columns = min(8, cdiv(shape.inputs, 512)), 16, 128
    elif size == BATCH_SIZES[1]:
        splits, rows, columns = min(4, cdiv(shape.inputs, 512)), 32, 128
    else:
        splits, rows, columns = 1, 32, 256
    return DensePlan(
        ShrinkTile(units, 1, depth, stages=3, rows=rows),
        splits,
        ExpandTile(rows, block_size(columns, max(shape.outputs))),
        overlap=size == BATCH_SIZES[0],
    )


def dense_plan(shape: DenseShape, tokens: int) -> DensePlan:
    """The rank limit plays no part: the kernels loop over each adapter's own rank."""
    return _plan(shape, next((size for size in BATCH_SIZES if tokens <= size), BATCH_SIZES[-1]))
