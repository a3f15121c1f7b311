"""The linear path: a shrink beside or within the layer's own GEMM, and an expand after it."""

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.launch.direct import cdiv
from moelora_kernels.launch.side_stream import LINEAR_SIDE
from moelora_kernels.launch.tiles import LinearPlan
from moelora_kernels.linear.layer import LinearLora, LinearWeights, TokenGroups
from moelora_kernels.moe.sort import UNIT_RANKS


def new_shrunk(layer: LinearLora, plan: LinearPlan, x: torch.Tensor) -> torch.Tensor:
    """float32 [tokens, splits, slices, ranks]. Ranks' shares of the input add up as splits do."""
    ranks = cdiv(layer.max_rank, UNIT_RANKS) * UNIT_RANKS
    size = (x.shape[0], plan.splits, len(layer.shape.outputs), ranks)
    return x.new_empty(size, dtype=torch.float32)


def shrink(
    kernels: Kernels,
    plan: LinearPlan,
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    shrunk: torch.Tensor,
) -> None:
    """With `plan.overlap`, `x` and `shrunk` must live, untouched, until `expand` or a join."""
    if x.shape[0] and plan.overlap:
        LINEAR_SIDE.fork(x.device)
        with LINEAR_SIDE.beside(x.device):
            kernels.shrink_tokens(layer, groups, x, shrunk, plan)
    elif x.shape[0]:
        kernels.shrink_tokens(layer, groups, x, shrunk, plan)


def expand(
    kernels: Kernels,
    plan: LinearPlan,
    layer: LinearLora,
    groups: TokenGroups,
    shrunk: torch.Tensor,
    out: torch.Tensor,
) -> None:
    if out.shape[0]:
        if plan.overlap:
            LINEAR_SIDE.join(out.device)
        kernels.expand_tokens(layer, groups, shrunk, out, plan)


def multiply(
    kernels: Kernels,
    plan: LinearPlan,
    layer: LinearLora,
    groups: TokenGroups,
    x: torch.Tensor,
    weights: LinearWeights,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """The whole layer, for a plan with a `base`."""
    shrunk = new_shrunk(layer, plan, x)
    out = kernels.multiply_tokens(layer, groups, x, weights, bias, shrunk, plan)
    kernels.expand_tokens(layer, groups, shrunk, out, plan)
    return out
