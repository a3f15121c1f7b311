"""Copy each token to its sorted rows, for a host GEMM that reads an expert's rows as one block."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.moe.layer import LayerShape
from moelora_kernels.moe.sort import SortedPairs
from moelora_kernels.table import load_rows

_ROWS, _COLUMNS = 8, 512


@triton.jit
def _gather_rows(
    x: tl.tensor,
    row_pairs: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    pair_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x [tokens, HIDDEN] to out [pairs, HIDDEN], and row_pairs to its inverse.

    Grid: blocks of BLOCK_M rows x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    row = tl.program_id(0) // BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    live = row < tl.load(bounds + EXPERTS)
    pair = tl.load(row_pairs + row, live, 0)
    values = load_rows(x, (pair // TOP_K).to(tl.int64) * HIDDEN, live, n, HIDDEN)
    at = row.to(tl.int64)[:, None] * HIDDEN + n[None, :]
    tl.store(out + at, values, live[:, None] & (n < HIDDEN)[None, :])
    if tl.program_id(0) % BLOCKS == 0:
        tl.store(pair_rows + pair, row, live)


@functools.cache
def _gather_launch(experts: int, top_k: int, hidden: int) -> Launch:
    sizes = {"BLOCK_M": _ROWS, "BLOCK_N": _COLUMNS}
    return Launch(_gather_rows, EXPERTS=experts, TOP_K=top_k, HIDDEN=hidden, **sizes)


def gather_rows(
    shape: LayerShape, order: SortedPairs, x: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """out[row] = the token of that row. Returns the row of each routed pair."""
    pair_rows = order.pairs.new_empty(len(out))
    programs = cdiv(len(out), _ROWS) * cdiv(shape.hidden, _COLUMNS)
    launch = _gather_launch(shape.experts, shape.top_k, shape.hidden)
    launch(programs, x, order.pairs, order.bounds, out, pair_rows)
    return pair_rows
