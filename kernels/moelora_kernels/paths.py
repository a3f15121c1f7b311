"""The two kernel paths, put together from either the Triton kernels or their torch twins."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch

from moelora_kernels import (
    dense,
    dense_torch,
    fp8,
    fused,
    shrink,
    sort,
    sorted_torch,
    staged,
    staged_sorted,
    staged_torch,
    total,
)
from moelora_kernels.layer import BaseWeights, Fp8Rows, LoraLayer, Routing
from moelora_kernels.side_stream import beside, join
from moelora_kernels.tiles import FusedPlan, Plan, SortedPlan, StagedPlan


@dataclass(frozen=True)
class Kernels:
    name: str
    staged: ModuleType
    dense: ModuleType
    total: ModuleType
    sort: ModuleType
    shrink: ModuleType
    staged_sorted: ModuleType
    fused: ModuleType
    fp8: ModuleType


TRITON = Kernels("Triton", staged, dense, total, sort, shrink, staged_sorted, fused, fp8)
TORCH = Kernels("torch", staged_torch, dense_torch, staged_torch, *[sorted_torch] * 5)


class StagedPass(ABC):
    """One batch on the staged path.

    Create it before the host's first GEMM. Then call `activate` and `total` in place of the
    host's activation and sum.
    """

    def __init__(self, kernels: Kernels, layer: LoraLayer, routing: Routing) -> None:
        self._kernels, self._layer, self._routing = kernels, layer, routing
        self._shrunk_hidden: torch.Tensor | None = None
        self.finished = False

    @abstractmethod
    def _activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Returns the shrink of `hidden`."""

    @abstractmethod
    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None: ...

    def activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> None:
        join(gate_up.device)
        self._shrunk_hidden = self._activate(gate_up, hidden)

    def total(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """`out` may share memory with `hidden`, which is no longer read. `rows` may change."""
        if self._shrunk_hidden is None:
            raise RuntimeError("The host reached its sum without calling its activation stage.")
        self._total(rows, self._shrunk_hidden, out)
        self.finished = True


class _ByPair(StagedPass):
    def __init__(
        self,
        kernels: Kernels,
        plan: StagedPlan,
        layer: LoraLayer,
        routing: Routing,
        x: torch.Tensor,
    ) -> None:
        super().__init__(kernels, layer, routing)
        self._plan, self._x = plan, x  # kept until the side stream has read it
        self._shrunk = x.new_empty((routing.pairs, 2, layer.max_gate_up_rank), dtype=torch.float32)
        with beside(x.device):
            kernels.staged.shrink_pairs(layer, routing, x, self._shrunk, plan.shrink)

    def _activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return self._kernels.staged.activate_pairs(
            self._layer, self._routing, gate_up, self._shrunk, hidden, self._plan.activate
        )

    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None:
        self._kernels.staged.total_pairs(
            self._layer, self._routing, rows, shrunk, out, self._plan.total
        )


class _Sorted(StagedPass):
    def __init__(
        self,
        kernels: Kernels,
        plan: SortedPlan,
        layer: LoraLayer,
        routing: Routing,
        x: torch.Tensor,
    ) -> None:
        super().__init__(kernels, layer, routing)
        self._plan, self._x = plan, x  # kept until the side stream has read it
        with beside(x.device):
            self._order = kernels.sort.sort_pairs(layer, routing, plan.rows, plan.sort_block)
            self._shrunk = kernels.shrink.shrink_rows(
                layer, self._order, x, plan.shrink_gate_up, down=False
            )

    def _activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        kernels, layer, order, plan = self._kernels, self._layer, self._order, self._plan
        kernels.staged_sorted.activate_rows(
            layer, order, gate_up, self._shrunk, hidden, plan.activate
        )
        return kernels.shrink.shrink_rows(layer, order, hidden, plan.shrink_down, down=True)

    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None:
        self._kernels.staged_sorted.add_down_rows(
            self._layer, self._order, self._routing, shrunk, rows, self._plan.add_down
        )
        self._kernels.total.sum_rows(self._routing, rows, out)


def begin_stages(
    kernels: Kernels,
    plan: StagedPlan | SortedPlan,
    layer: LoraLayer,
    routing: Routing,
    x: torch.Tensor,
) -> StagedPass:
    if isinstance(plan, SortedPlan):
        return _Sorted(kernels, plan, layer, routing, x)
    return _ByPair(kernels, plan, layer, routing, x)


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
    gemms, shrink_rows = kernels.fused, kernels.shrink.shrink_rows
    order = kernels.sort.sort_pairs(layer, routing, plan.rows, plan.sort_block)
    # Both shrinks stay alive to the end: a chained kernel may outlast the launch after it.
    shrunk_x = shrink_rows(layer, order, x, plan.shrink_gate_up, down=False)
    gemms.gate_up_rows(layer, base, order, quantised_x or x, shrunk_x, hidden, plan.gate_up)
    inputs = hidden
    if base.scales is not None:
        inputs = kernels.fp8.quantise_rows(hidden, fp8.group_columns(base.scales, base.down))
    shrunk_hidden = shrink_rows(layer, order, hidden, plan.shrink_down, down=True, is_sorted=True)
    gemms.down_rows(layer, base, order, routing, inputs, shrunk_hidden, rows, plan.down)
    kernels.total.sum_rows(routing, rows, out)


def compile_plan(
    plan: Plan, layer: LoraLayer, base: BaseWeights | None, slots: torch.Tensor
) -> None:
    """Run one token through `plan`. No kernel specialises on the batch, so none compiles later.

    Only a fused plan needs `base`.
    """
    shape = layer.shape
    new = partial(torch.zeros, dtype=shape.dtype, device=slots.device)
    experts = new((1, shape.top_k), dtype=torch.int32)
    routing = Routing(experts, new((1, shape.top_k), dtype=torch.float32), slots)
    x, out = new((1, shape.hidden)), new((1, shape.hidden))
    hidden, rows = new((shape.top_k, shape.width)), new((shape.top_k, shape.hidden))
    if isinstance(plan, FusedPlan):
        assert base is not None
        quantised = None
        if base.scales is not None:
            scales = new((1, base.scales.gate_up.shape[2]), dtype=torch.float32)
            quantised = Fp8Rows(x.to(base.gate_up.dtype), scales)
        scratch = {"hidden": hidden, "rows": rows, "out": out}
        run_fused(TRITON, plan, layer, base, routing, x, **scratch, quantised_x=quantised)
    else:
        stages = begin_stages(TRITON, plan, layer, routing, x)
        stages.activate(new((shape.top_k, shape.activation.inputs * shape.width)), hidden)
        stages.total(rows, out)
