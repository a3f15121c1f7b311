"""What the producer and the consumers share: the sizes, and the ring of stages.

A ring is (inputs, weights, items, full, empty). A stage holds 128 rows of inputs and 256 rows of
weights, each of 128 bytes. An item's first stage also holds its number. Steps count stages from
the start of the program.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

STAGES = gl.constexpr(4)
HALF = gl.constexpr(128)
ONE_VALUE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Sizes(NamedTuple):
    N: int  # output columns
    K: int
    BLOCK_K: int  # of a K step
    IS_FP8: bool
    IS_DOWN: bool
    INTERLEAVED: bool
    BLOCK_N: int  # of an item's output
    BLOCKS: int  # of such columns
    GROUP: int  # of tiles, which take each block side by side, and so share weights through L2
    UNITS: int  # in a stage of adapters, whose 64 lanes gate and up share
    TOP_K: int
    MAX_RANK: int
    SLOT_STRIDE: int


@gluon.constexpr_function
def lines(elements: int) -> gl.BlockedLayout:
    """Eight threads side by side, with so many elements each."""
    return gl.BlockedLayout([1, elements], [4, 8], [4, 1], [1, 0])


@gluon.jit
def new_ring(dtype: gl.constexpr, BLOCK_K: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=2)
    inputs = gl.allocate_shared_memory(dtype, [STAGES, 128, BLOCK_K], layout)
    weights = gl.allocate_shared_memory(dtype, [2 * STAGES, HALF, BLOCK_K], layout)
    items = gl.allocate_shared_memory(gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128 + 1)  # each thread's copies, and the TMA's
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()
    return inputs, weights, items, full, empty


@gluon.jit
def view(
    memory: gl.shared_memory_descriptor,
    dtype: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """As a list of other matrices. One wider than 128 bytes lies in strips of that width."""
    BITS: gl.constexpr = dtype.primitive_bitwidth
    COUNT: gl.constexpr = (
        memory.numel * memory.dtype.primitive_bitwidth // (BLOCK_M * BLOCK_N * BITS)
    )
    return memory._reinterpret(
        dtype, [COUNT, BLOCK_M, BLOCK_N], gl.NVMMASharedLayout(128, BITS, rank=2)
    )


@gluon.jit
def await_full(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[3].index(step % STAGES), (step // STAGES) & 1)
    return step % STAGES


@gluon.jit
def await_empty(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[4].index(step % STAGES), ((step // STAGES) & 1) ^ 1)
    return step % STAGES


@gluon.jit
def release(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.arrive(ring[4].index(step % STAGES))
