"""The sum over each token's pairs."""

import functools

import torch
import triton
import triton.language as tl

from moelora_kernels.launch.chaining import await_previous
from moelora_kernels.launch.direct import Launch, cdiv
from moelora_kernels.moe.layer import Routing

_MOST_COLUMNS = 1024


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    weights: tl.tensor,
    pair_rows: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """rows [tokens x TOP_K, HIDDEN] to out [tokens, HIDDEN].

    Grid: tokens x blocks of BLOCK_N columns.
    """
    await_previous(CHAINED)
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        is_routed, at = tl.load(experts + pair) >= 0, pair
        if pair_rows is not None:
            at = tl.where(is_routed, tl.load(pair_rows + pair), 0).to(tl.int64)
        # An unrouted row holds anything. Dropping it after the load keeps the loads independent.
        row = tl.load(rows + at * HIDDEN + n, n < HIDDEN, 0.0)
        if weights is not None:
            row *= tl.load(weights + pair)
        total += tl.where(is_routed, row.to(tl.float32), 0.0)
    tl.store(out + token * HIDDEN + n, total, n < HIDDEN)


@functools.cache
def _sum_launch(top_k: int, hidden: int) -> Launch:
    columns = min(_MOST_COLUMNS, triton.next_power_of_2(hidden))
    return Launch(_sum_rows, TOP_K=top_k, HIDDEN=hidden, BLOCK_N=columns)


def sum_rows(
    routing: Routing,
    rows: torch.Tensor,
    weights: torch.Tensor | None,
    pair_rows: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """out[t] = the sum of rows[p], times any weights[p], over the routed pairs of t.

    With `pair_rows`, it reads rows[pair_rows[p]].
    """
    tokens, hidden = out.shape
    launch = _sum_launch(routing.experts.shape[1], hidden)
    launch(tokens * cdiv(hidden, _MOST_COLUMNS), rows, weights, pair_rows, routing.experts, out)
