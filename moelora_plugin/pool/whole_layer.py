"""A layer of experts on moelora's GEMMs alone, for a host that lends neither stages nor buffers."""

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, Plan
from moelora_kernels.moe.layer import BaseWeights, LoraLayer, Routing
from moelora_kernels.moe.paths import run_fused, run_gemv


def run_whole_layer(
    kernels: Kernels,
    plan: Plan,
    layer: LoraLayer,
    base: BaseWeights,
    routing: Routing,
    x: torch.Tensor,
) -> torch.Tensor:
    batch, out = (layer, base, routing, x), torch.empty_like(x)
    if isinstance(plan, GemvPlan):
        run_gemv(kernels, plan, *batch, out)
    else:
        assert isinstance(plan, FusedPlan)
        hidden = x.new_empty((routing.pairs, layer.shape.width))
        rows = x.new_empty((routing.pairs, layer.shape.hidden))
        run_fused(kernels, plan, *batch, hidden=hidden, rows=rows, out=out)
    return out
