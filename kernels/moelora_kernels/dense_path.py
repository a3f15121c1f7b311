"""The dense path: a shrink beside the layer's own GEMM, and an expand after it."""

import torch

from moelora_kernels.dense_layer import DenseLora, TokenGroups
from moelora_kernels.launch import cdiv
from moelora_kernels.paths import Kernels
from moelora_kernels.side_stream import DENSE_SIDE
from moelora_kernels.sort import UNIT_RANKS
from moelora_kernels.tiles import DensePlan


def new_shrunk(layer: DenseLora, plan: DensePlan, x: torch.Tensor) -> torch.Tensor:
    """float32 [tokens, splits, slices, ranks]. Ranks' shares of the input add up as splits do."""
    ranks = cdiv(layer.max_rank, UNIT_RANKS) * UNIT_RANKS
    size = (x.shape[0], plan.splits, len(layer.shape.outputs), ranks)
    return x.new_empty(size, dtype=torch.float32)


def shrink(
    kernels: Kernels,
    plan: DensePlan,
    layer: DenseLora,
    groups: TokenGroups,
    x: torch.Tensor,
    shrunk: torch.Tensor,
) -> None:
    """With `plan.overlap`, `x` and `shrunk` must live, untouched, until `expand` or a join."""
    if x.shape[0] and plan.overlap:
        DENSE_SIDE.fork(x.device)
        with DENSE_SIDE.beside(x.device):
            kernels.dense.shrink_tokens(layer, groups, x, shrunk, plan)
    elif x.shape[0]:
        kernels.dense.shrink_tokens(layer, groups, x, shrunk, plan)


def expand(
    kernels: Kernels,
    plan: DensePlan,
    layer: DenseLora,
    groups: TokenGroups,
    shrunk: torch.Tensor,
    out: torch.Tensor,
) -> None:
    if out.shape[0]:
        if plan.overlap:
            DENSE_SIDE.join(out.device)
        kernels.dense.expand_tokens(layer, groups, shrunk, out, plan)
