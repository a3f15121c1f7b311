"""Adapters on embeddings and norms. Neither has a GEMM, so a program takes one token."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.linear.layer import ROWS_ENTRY, LinearLora, LinearShape
from moelora_kernels.moe.sort import UNIT
from moelora_kernels.table import A, B, find_entry, load_offset, load_rank, load_rows, load_scale

_BLOCK_N = 1024
_ROWS_ENTRY = tl.constexpr(ROWS_ENTRY)


@triton.jit
def _find_row(arena: tl.tensor, entry: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The place of row `number` among the replaced ones, or -1."""
    count = load_rank(entry, True)
    place = tl.where(number < count, number, -1)
    if (count > 0) & (tl.load(entry + 3) == 0):
        numbers = (arena + tl.load(entry + A)).to(tl.pointer_type(tl.int32))
        low, high = 0, count - 1
        while low < high:
            middle = (low + high) // 2
            is_below = tl.load(numbers + middle) < number
            low, high = tl.where(is_below, middle + 1, low), tl.where(is_below, high, middle)
        place = tl.where(tl.load(numbers + low) == number, low, -1)
    return place


@triton.jit
def _embed_tokens(
    ids: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    FIRST_ID: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Changes out [tokens, N] for those of ids [tokens] that are among the K from FIRST_ID.

    Grid: tokens x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    token, n = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_N
    slot, number = tl.load(slots + token), tl.load(ids + token).to(tl.int32) - FIRST_ID
    if (slot < 0) | (number < 0) | (number >= K):
        return
    entry = find_entry(table, slot, 0, 0, SLOT_STRIDE)
    rows = find_entry(table, slot, 0, _ROWS_ENTRY, SLOT_STRIDE)
    rank, place = load_rank(entry, True), _find_row(arena, rows, number)
    if (rank == 0) & (place < 0):
        return
    n += tl.arange(0, BLOCK_N)
    outputs = out + token.to(tl.int64) * N + n
    if place < 0:
        total = tl.load(outputs, n < N, 0.0).to(tl.float32)
    else:
        replaced = arena + load_offset(rows, True, B, ALIGN) + place.to(tl.int64) * N
        total = tl.load(replaced + n, n < N, 0.0).to(tl.float32)
    a_at, b_at = tl.load(entry + A), load_offset(entry, True, B, ALIGN)
    for first in range(0, rank, UNIT):
        r = first + tl.arange(0, UNIT).to(tl.int64)
        a = tl.load(arena + a_at + r * K + number, r < rank, 0.0).to(tl.float32)
        b = load_rows(arena, b_at + r * N, r < rank, n, N).to(tl.float32)
        total += load_scale(entry, True) * tl.sum(a[:, None] * b, 0)
    tl.store(outputs, total, n < N)


@functools.cache
def _embed_launch(shape: LinearShape, slot_stride: int, first_id: int) -> Launch:
    return Launch(
        _embed_tokens,
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        FIRST_ID=first_id,
        K=shape.inputs,
        N=shape.outputs[0],
        BLOCK_N=_BLOCK_N,
        num_warps=8,
    )


def embed_tokens(
    layer: LinearLora, slots: torch.Tensor, ids: torch.Tensor, first_id: int, out: torch.Tensor
) -> None:
    """out[t] = (the replaced row of ids[t], or else out[t]) + scale B A[:, ids[t]]."""
    launch = _embed_launch(layer.shape, layer.table.stride(0), first_id)
    launch(len(out) * cdiv(out.shape[1], _BLOCK_N), ids, out, slots, layer.arena, layer.table)


@triton.jit
def _scale_tokens(
    out: tl.tensor,
    slots: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Applies a gain [N] along out [tokens, WIDTH], once for each head.

    Grid: tokens x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    token, n = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_N
    slot = tl.load(slots + token)
    vectors = find_entry(table, slot, 0, 1, SLOT_STRIDE)
    if load_rank(vectors, slot >= 0) == 0:
        return
    n += tl.arange(0, BLOCK_N)
    gain = tl.load(arena + load_offset(vectors, True, A, ALIGN) + n % N).to(tl.float32)
    outputs = out + token.to(tl.int64) * WIDTH + n
    tl.store(outputs, tl.load(outputs, n < WIDTH).to(tl.float32) * (1 + gain), n < WIDTH)


@functools.cache
def _scale_launch(shape: LinearShape, slot_stride: int, width: int) -> Launch:
    sizes = {"N": shape.outputs[0], "WIDTH": width, "BLOCK_N": _BLOCK_N}
    return Launch(_scale_tokens, SLOT_STRIDE=slot_stride, ALIGN=shape.alignment, **sizes)


def scale_tokens(layer: LinearLora, slots: torch.Tensor, out: torch.Tensor) -> None:
    launch = _scale_launch(layer.shape, layer.table.stride(0), out.shape[1])
    launch(len(out) * cdiv(out.shape[1], _BLOCK_N), out, slots, layer.arena, layer.table)
