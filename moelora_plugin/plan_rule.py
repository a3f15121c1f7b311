"""The plan of last resort, derived from the shapes."""

import torch

from moelora_kernels.tiles import FusedPlan, GemmTile, PairTile, Plan, ShrinkTile, StagedPlan
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.plans import PlanQuery


@hookimpl(trylast=True)
def moelora_kernel_plan(query: PlanQuery) -> Plan:
    if query.tokens <= 32 or query.shape.dtype == torch.float32:
        return StagedPlan(PairTile(4, 1024), PairTile(16, 128), PairTile(16, 64))
    return FusedPlan(
        64, 1024, ShrinkTile(2, 2, 64), GemmTile(64, 64), ShrinkTile(2, 2, 64), GemmTile(128, 64)
    )
