"""DoRA on experts: scale the output of a base GEMM. B already holds the gain."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv, next_power_of_2
from moelora_kernels.moe.layer import LayerShape, LoraLayer, Routing
from moelora_kernels.table import (
    B,
    Target,
    find_entry,
    load_has_gain,
    load_offset,
    load_rank,
    load_rows,
)

_MOST_COLUMNS = 1024


@triton.jit
def load_gains(
    arena: tl.tensor,
    entry: tl.tensor,
    present: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """[rows, columns], from each row's entry. 1 where it has no DoRA."""
    at = load_offset(entry, present, B, ALIGN) + load_rank(entry, present) * N
    return 1 + load_rows(arena, at, load_has_gain(entry, present), n, N).to(tl.float32)


@triton.jit
def _scale_pairs(
    rows: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST_TARGET: tl.constexpr,
    TARGETS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Applies each target's gain [N] to its part of rows [pairs, TARGETS x N].

    Grid: pairs x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pair = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    expert, slot = tl.load(experts + pair), tl.load(slots + pair // TOP_K)
    present = (expert >= 0) & (slot >= 0) & (slot < SLOTS)
    for part in tl.static_range(TARGETS):
        entry = find_entry(table, slot, expert, FIRST_TARGET + part, SLOT_STRIDE)
        if load_has_gain(entry, present):
            gains = arena + load_offset(entry, True, B, ALIGN) + load_rank(entry, True) * N
            gain = 1 + tl.load(gains + n, n < N, 0.0).to(tl.float32)
            own = rows + pair * TARGETS * N + (n * TARGETS + part if INTERLEAVED else part * N + n)
            tl.store(own, tl.load(own, n < N, 0.0).to(tl.float32) * gain, n < N)


@functools.cache
def _launch(shape: LayerShape, slot_stride: int, slots: int, down: bool) -> Launch:
    targets, columns = (1, shape.hidden) if down else (shape.activation.inputs, shape.width)
    return Launch(
        _scale_pairs,
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        SLOTS=slots,
        TOP_K=shape.top_k,
        FIRST_TARGET=int(Target.DOWN) if down else int(Target.DOWN) - targets,
        TARGETS=targets,
        INTERLEAVED=shape.activation.interleaved and targets > 1,
        N=columns,
        BLOCK_N=min(_MOST_COLUMNS, next_power_of_2(columns)),
    )


def scale_pairs(layer: LoraLayer, routing: Routing, rows: torch.Tensor, down: bool) -> None:
    """`rows` is the output of the down GEMM, or else of gate_up."""
    shape = layer.shape
    programs = routing.pairs * cdiv(shape.hidden if down else shape.width, _MOST_COLUMNS)
    launch = _launch(shape, layer.table.stride(0), layer.slots, down)
    launch(programs, rows, routing.experts, routing.slots, layer.arena, layer.table)
