"""LoRA on `kv_b_proj` where latent attention has absorbed it into the query and the output.

B has, for each head, key rows B_K and then value rows B_V. For each head of a token:

    query:  out += scale (x B_K) A        value:  out += scale (x A^T) B_V^T
"""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.launch.tiles import block_size
from moelora_kernels.linear.layer import LinearLora, LinearShape, TokenGroups
from moelora_kernels.table import A, B, find_entry, load_offset, load_rank, load_rows, load_scale

_BLOCK_M = 16


@triton.jit(do_not_specialize=["count"])
def _absorb_tokens(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    tokens: tl.tensor,
    bounds: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    B_LENGTH: tl.constexpr,
    IS_QUERY: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """From x [count, HEADS, K] to out [count, HEADS, N].

    Grid: tiles of BLOCK_M tokens x SLOTS x HEADS. In a slot's group, these tokens come first.
    """
    await_previous(CHAINED)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    slot, tile = tl.program_id(0) // HEADS % SLOTS, tl.program_id(0) // (HEADS * SLOTS)
    first, end = tl.load(bounds + slot) + tile * BLOCK_M, tl.load(bounds + slot + 1)
    entry = find_entry(table, slot, 0, 0, SLOT_STRIDE)
    rank = load_rank(entry, first < end)
    if rank == 0:
        return
    place = first + tl.arange(0, BLOCK_M)
    token = tl.load(tokens + place, place < end, count).to(tl.int64)
    live, x_rows = token < count, token * x_token_stride + head * x_head_stride
    outputs = out + (token * out_token_stride + head * out_head_stride)[:, None]
    a_at = load_offset(entry, True, A, ALIGN)
    b_at = load_offset(entry, True, B, ALIGN) + head * (B_LENGTH // HEADS)
    for first_rank in range(0, rank, RANKS):
        r = first_rank + tl.arange(0, RANKS).to(tl.int64)
        if IS_QUERY:
            down_rows, up_rows = b_at + r * B_LENGTH, a_at + r * N
        else:
            down_rows, up_rows = a_at + r * K, b_at + r * B_LENGTH + (B_LENGTH // HEADS - N)
        shrunk = tl.zeros((BLOCK_M, RANKS), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            down = load_rows(arena, down_rows, r < rank, k, K).to(x.dtype.element_ty)
            rows = load_rows(x, x_rows, live, k, K)
            shrunk = tl.dot(rows, down.T, shrunk, input_precision="ieee")
        scaled = (shrunk * load_scale(entry, True)).to(out.dtype.element_ty)
        for start in range(0, N, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            up = load_rows(arena, up_rows, r < rank, n, N).to(scaled.dtype)
            mask = live[:, None] & (n < N)[None, :]
            total = tl.load(outputs + n[None, :], mask, 0.0).to(tl.float32)
            tl.store(outputs + n[None, :], tl.dot(scaled, up, total, input_precision="ieee"), mask)
        tl.debug_barrier()  # the next ranks read what other threads have stored


@functools.cache
def _launch(shape: LinearShape, is_query: bool, *sizes: int) -> Launch:
    slots, slot_stride, max_rank, heads, inputs, outputs = sizes
    return Launch(
        _absorb_tokens,
        SLOT_STRIDE=slot_stride,
        ALIGN=shape.alignment,
        SLOTS=slots,
        HEADS=heads,
        B_LENGTH=shape.outputs[0],
        IS_QUERY=is_query,
        K=inputs,
        N=outputs,
        RANKS=block_size(64, max_rank),
        BLOCK_M=_BLOCK_M,
        BLOCK_K=block_size(128, inputs),
        BLOCK_N=block_size(128, outputs),
        num_stages=2,
    )


def absorb_tokens(
    layer: LinearLora, groups: TokenGroups, x: torch.Tensor, out: torch.Tensor, is_query: bool
) -> None:
    """Both are [the batch's first tokens, heads, columns], with any strides but the last."""
    count, heads, inputs = x.shape
    sizes = layer.slots, layer.table.stride(0), layer.max_rank, heads, inputs, out.shape[2]
    strides, pool = (*x.stride()[:2], *out.stride()[:2]), (layer.arena, layer.table)
    programs = cdiv(count, _BLOCK_M) * layer.slots * heads
    launch = _launch(layer.shape, is_query, *sizes)
    launch(programs, x, out, count, *strides, groups.tokens, groups.bounds, *pool)
