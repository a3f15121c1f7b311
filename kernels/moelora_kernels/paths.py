"""The two kernel paths, put together from either the Triton kernels or their torch twins."""

from dataclasses import dataclass
from types import ModuleType

import torch

from moelora_kernels import dense, dense_torch, fused, fused_torch, sort, staged, staged_torch
from moelora_kernels.layer import BaseWeights, Fp8Rows, LoraLayer, Routing
from moelora_kernels.side_stream import beside, join
from moelora_kernels.tiles import FusedPlan, Plan, StagedPlan


@dataclass(frozen=True)
class Kernels:
    name: str
    staged: ModuleType
    sort: ModuleType
    fused: ModuleType
    dense: ModuleType


TRITON = Kernels("Triton", staged, sort, fused, dense)
TORCH = Kernels("torch", staged_torch, fused_torch, fused_torch, dense_torch)


class StagedPass:
    """One batch on the staged path.

    Create it before the host's first GEMM. Then call `activate` and `total` in place of the
    host's activation and sum.
    """

    def __init__(
        self,
        kernels: Kernels,
        plan: StagedPlan,
        layer: LoraLayer,
        routing: Routing,
        x: torch.Tensor,
    ) -> None:
        self._kernels, self._plan = kernels.staged, plan
        self._layer, self._routing = layer, routing
        self._partials: torch.Tensor | None = None
        self.finished = False
        self._shrunk = x.new_empty((routing.pairs, 2, layer.max_gate_up_rank), dtype=torch.float32)
        with beside(x.device):
            self._kernels.shrink_pairs(layer, routing, x, self._shrunk, plan.shrink)

    def activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> None:
        join(gate_up.device)
        self._partials = self._kernels.activate_pairs(
            self._layer, self._routing, gate_up, self._shrunk, hidden, self._plan.activate
        )

    def total(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """`out` may share memory with `hidden`, which is no longer read."""
        if self._partials is None:
            raise RuntimeError("The host reached its sum without calling its activation stage.")
        self._kernels.total_pairs(
            self._layer, self._routing, rows, self._partials, out, self._plan.total
        )
        self.finished = True


def begin_stages(
    kernels: Kernels, plan: StagedPlan, layer: LoraLayer, routing: Routing, x: torch.Tensor
) -> StagedPass:
    """For any plan but a fused one."""
    return StagedPass(kernels, plan, layer, routing, x)


def run_fused(
    kernels: Kernels,
    plan: FusedPlan,
    layer: LoraLayer,
    base: BaseWeights,
    routing: Routing,
    x: torch.Tensor,
    *,
    hidden: torch.Tensor,
    rows: torch.Tensor,
    out: torch.Tensor,
    quantised_x: Fp8Rows | None = None,
) -> None:
    """The whole layer. `hidden` [pairs, width] and `rows` [pairs, hidden] are scratch space.

    FP8 weights need `quantised_x`. The adapters read `x`.
    """
    if routing.tokens == 0:
        return
    ops = kernels.fused
    order = kernels.sort.sort_pairs(layer, routing, plan.rows, plan.sort_block)
    shrunk = ops.shrink_rows(layer, order, x, plan.shrink_gate_up, down=False)
    ops.gate_up_rows(layer, base, order, x, shrunk, hidden, plan.gate_up)
    shrunk = ops.shrink_rows(layer, order, hidden, plan.shrink_down, down=True)
    ops.down_rows(layer, base, order, routing, hidden, shrunk, rows, plan.down)
    ops.sum_rows(routing, rows, out)


def compile_plan(plan: Plan, layer: LoraLayer, base: BaseWeights, slots: torch.Tensor) -> None:
    """Run one token through `plan`. No kernel specialises on the batch, so none compiles later."""
    shape, new = layer.shape, base.down.new_zeros
    experts = new((1, shape.top_k), dtype=torch.int32)
    routing = Routing(experts, new((1, shape.top_k), dtype=torch.float32), slots)
    x, out = new((1, shape.hidden)), new((1, shape.hidden))
    hidden, rows = new((shape.top_k, shape.width)), new((shape.top_k, shape.hidden))
    if isinstance(plan, FusedPlan):
        run_fused(TRITON, plan, layer, base, routing, x, hidden=hidden, rows=rows, out=out)
    else:
        stages = StagedPass(TRITON, plan, layer, routing, x)
        stages.activate(new((shape.top_k, base.gate_up.shape[1])), hidden)
        stages.total(rows, out)
