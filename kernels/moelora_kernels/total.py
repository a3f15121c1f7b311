"""The sum over each token's pairs."""

import torch
import triton
import triton.language as tl

from moelora_kernels.chaining import await_previous, chain_arguments
from moelora_kernels.layer import Routing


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


def sum_rows(routing: Routing, rows: torch.Tensor, out: torch.Tensor) -> None:
    """out[t] = the sum of rows[p] over the routed pairs of t."""
    tokens, hidden = out.shape
    columns = min(1024, triton.next_power_of_2(hidden))
    _sum_rows[(tokens * triton.cdiv(hidden, columns),)](
        rows,
        routing.experts,
        out,
        routing.experts.shape[1],
        hidden,
        columns,
        **chain_arguments(),
    )
