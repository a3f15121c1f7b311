"""Logits from the rows of the head that an adapter has replaced: a few tokens', or all."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.launch.tiles import block_size
from moelora_kernels.linear.kernels import find_tile, most_tiles
from moelora_kernels.linear.layer import NEVER, ROWS_ENTRY, LinearLora, LinearShape, TokenGroups
from moelora_kernels.table import A, B, find_entry, load_offset, load_rank, load_rows

_BLOCK_M, _BLOCK_N, _PROGRAMS = 16, 64, 512
_ROWS_ENTRY, _NEVER = tl.constexpr(ROWS_ENTRY), tl.constexpr(NEVER)


@triton.jit(do_not_specialize=["count"])
def _replace_logits(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    bounds: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """From x [count, K] to columns of out [count, N].

    Grid: tiles of BLOCK_M tokens x PROGRAMS, which share out blocks of BLOCK_N rows.
    """
    await_previous(CHAINED)
    slot, first, end = find_tile(bounds, tl.program_id(0) // PROGRAMS, SLOTS, KEYS, BLOCK_M)
    entry = find_entry(table, slot, 0, _ROWS_ENTRY, SLOT_STRIDE)
    replaced = load_rank(entry, first < end)
    if replaced == 0:
        return
    are_first, rows_at = tl.load(entry + 3) != 0, load_offset(entry, True, B, ALIGN)
    numbers = (arena + tl.load(entry + A)).to(tl.pointer_type(tl.int32))
    place = first + tl.arange(0, BLOCK_M)
    token = tl.load(tokens + place, place < end, count).to(tl.int64)
    written, listed = tl.where(are_first, N, replaced), tl.where(are_first, 0, replaced)
    for start in range(tl.program_id(0) % PROGRAMS * BLOCK_N, written, PROGRAMS * BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        is_held, total = n < replaced, tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for depth in range(0, K, BLOCK_K):
            k = depth + tl.arange(0, BLOCK_K)
            rows = load_rows(arena, rows_at + n.to(tl.int64) * K, is_held, k, K)
            inputs = load_rows(x, token * X_STRIDE, token < count, k, K)
            total = tl.dot(inputs, rows.to(inputs.dtype).T, total, input_precision="ieee")
        column = tl.where(are_first, n, tl.load(numbers + n, n < listed, 0))
        if bias is not None:
            total += tl.load(bias + column, is_held, 0.0).to(tl.float32)[None, :]
        mask = (token < count)[:, None] & (n < written)[None, :]
        total = tl.where(is_held[None, :], total, _NEVER)
        tl.store(out + token[:, None] * OUT_STRIDE + column[None, :], total, mask)


@functools.cache
def _launch(shape: LinearShape, *sizes: int) -> Launch:
    slots, slot_stride, x_stride, out_stride, columns, programs = sizes
    return Launch(
        _replace_logits,
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        SLOTS=slots,
        KEYS=triton.next_power_of_2(slots),
        X_STRIDE=x_stride,
        OUT_STRIDE=out_stride,
        K=shape.inputs,
        N=columns,
        PROGRAMS=programs,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=block_size(256 // shape.dtype.itemsize, shape.inputs),
    )


def replace_logits(
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """`out` has a column for each of this rank's tokens of the vocabulary."""
    count, columns = out.shape
    programs = min(_PROGRAMS, cdiv(columns, _BLOCK_N))
    sizes = layer.slots, layer.table.stride(0), x.stride(0), out.stride(0), columns, programs
    tiles, pool = most_tiles(layer, groups, count, _BLOCK_M), (layer.arena, layer.table)
    launch = _launch(layer.shape, *sizes)
    launch(tiles * programs, x, bias, out, count, groups.tokens, groups.bounds, *pool)
