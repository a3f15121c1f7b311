"""The sum over each token's pairs."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.chaining import await_previous
from moelora_kernels.launch import Launch, cdiv
from moelora_kernels.layer import Routing

_MOST_COLUMNS = 1024


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        # An unrouted row holds anything. Dropping it after the load keeps the loads independent.
        row = tl.load(rows + pair * HIDDEN + n, n < HIDDEN, 0.0)
        total += tl.where(tl.load(experts + pair) >= 0, row.to(tl.float32), 0.0)
    tl.store(out + token * HIDDEN + n, total, n < HIDDEN)


@functools.cache
def _sum_launch(top_k: int, hidden: int) -> Launch:
    columns = min(_MOST_COLUMNS, triton.next_power_of_2(hidden))
    return Launch(_sum_rows, TOP_K=top_k, HIDDEN=hidden, COLUMNS=columns)


def sum_rows(routing: Routing, rows: torch.Tensor, out: torch.Tensor) -> None:
    """out[t] = the sum of rows[p] over the routed pairs of t."""
    tokens, hidden = out.shape
    launch = _sum_launch(routing.experts.shape[1], hidden)
    launch(tokens * cdiv(hidden, _MOST_COLUMNS), rows, routing.experts, out)
