"""The kernel paths, put together from either the Triton kernels or their torch twins."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from moelora_kernels.kernel_set import TRITON, Kernels
from moelora_kernels.launch.side_stream import EXPERTS_SIDE
from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, Plan, SortedPlan, StagedPlan
from moelora_kernels.moe import fp8
from moelora_kernels.moe.layer import BaseWeights, Fp8Rows, LoraLayer, Routing


@dataclass
class StagedPass(ABC):
    """One batch on the staged path.

    Create it before the host's first GEMM. Then call `activate` and `total` in place of the
    host's activation and sum.
    """

    kernels: Kernels
    layer: LoraLayer
    routing: Routing
    x: torch.Tensor

    def __post_init__(self) -> None:
        self._shrunk_hidden: torch.Tensor | None = None
        self.finished = False
        EXPERTS_SIDE.fork(self.x.device)

    @abstractmethod
    def _shrink(self) -> torch.Tensor: ...

    @abstractmethod
    def _activate(
        self, gate_up: torch.Tensor, shrunk: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        """Returns the shrink of `hidden`."""

    @abstractmethod
    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None: ...

    def activate(self, gate_up: torch.Tensor, hidden: torch.Tensor) -> None:
        # Launched after the host's first kernels, but it runs beside them from the fork on.
        with EXPERTS_SIDE.beside(self.x.device):
            shrunk = self._shrink()
        EXPERTS_SIDE.join(self.x.device)
        if self.layer.has_gains:
            self.kernels.scale_pairs(self.layer, self.routing, gate_up, False)
        self._shrunk_hidden = self._activate(gate_up, shrunk, hidden)

    def total(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """`out` may share memory with `hidden`, which is no longer read. `rows` may change."""
        if self._shrunk_hidden is None:
            raise RuntimeError("The host reached its sum without calling its activation stage.")
        if self.layer.has_gains:
            self.kernels.scale_pairs(self.layer, self.routing, rows, True)
        self._total(rows, self._shrunk_hidden, out)
        self.finished = True


@dataclass
class _ByPair(StagedPass):
    plan: StagedPlan

    def _shrink(self) -> torch.Tensor:
        layer, routing, x = self.layer, self.routing, self.x
        shrunk = x.new_empty((routing.pairs, 2, layer.max_gate_up_rank), dtype=torch.float32)
        self.kernels.shrink_pairs(layer, routing, x, shrunk, self.plan.shrink)
        return shrunk

    def _activate(
        self, gate_up: torch.Tensor, shrunk: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        return self.kernels.activate_pairs(
            self.layer, self.routing, gate_up, shrunk, hidden, self.plan.activate
        )

    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None:
        self.kernels.total_pairs(self.layer, self.routing, rows, shrunk, out, self.plan.total)


@dataclass
class _Sorted(StagedPass):
    plan: SortedPlan
    _pair_rows: torch.Tensor | None = field(default=None, init=False)

    def _shrink(self) -> torch.Tensor:
        kernels, layer, plan = self.kernels, self.layer, self.plan
        self._order = kernels.sort_pairs(layer, self.routing, plan.rows, plan.sort_block)
        return kernels.shrink_rows(layer, self._order, self.x, plan.shrink_gate_up, down=False)

    def _activate(
        self, gate_up: torch.Tensor, shrunk: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        kernels, layer, order, plan = self.kernels, self.layer, self._order, self.plan
        kernels.activate_rows(layer, order, gate_up, shrunk, hidden, plan.activate)
        return kernels.shrink_rows(layer, order, hidden, plan.shrink_down, down=True)

    def _total(self, rows: torch.Tensor, shrunk: torch.Tensor, out: torch.Tensor) -> None:
        kernels, layer, routing = self.kernels, self.layer, self.routing
        kernels.add_down_rows(layer, self._order, routing, shrunk, rows, self.plan.add_down)
        weights = routing.weights if layer.shape.unweighted_rows else None
        kernels.sum_rows(routing, rows, weights, self._pair_rows, out)


class GroupedPass(_Sorted):
    """For host GEMMs whose rows are sorted by expert, and lack the router weight.

    Call `gather` before the first. It serves no DoRA.
    """

    def gather(self, inputs: torch.Tensor) -> torch.Tensor:
        """Fills `inputs` [pairs, hidden]. Returns the bounds of the experts' rows."""
        kernels, layer, plan, x = self.kernels, self.layer, self.plan, self.x
        assert layer.shape.unweighted_rows and not layer.has_gains
        order = kernels.sort_pairs(layer, self.routing, plan.rows, plan.sort_block)
        # The copy waits for its writes, and the shrink for its reads.
        EXPERTS_SIDE.fork(x.device)
        with EXPERTS_SIDE.beside(x.device):
            self._shrunk = kernels.shrink_rows(layer, order, x, plan.shrink_gate_up, down=False)
        self._pair_rows = kernels.gather_rows(layer.shape, order, x, inputs)
        EXPERTS_SIDE.join(x.device)
        in_place = torch.arange(len(order.pairs), dtype=order.pairs.dtype, device=x.device)
        self._order = replace(order, pairs=in_place)
        return order.bounds

    def _shrink(self) -> torch.Tensor:
        return self._shrunk


def begin_stages(
    kernels: Kernels,
    plan: StagedPlan | SortedPlan,
    layer: LoraLayer,
    routing: Routing,
    x: torch.Tensor,
    is_grouped: bool = False,
) -> StagedPass:
    if isinstance(plan, SortedPlan):
        return (GroupedPass if is_grouped else _Sorted)(kernels, layer, routing, x, plan)
    return _ByPair(kernels, layer, routing, x, plan)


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

    FP8 weights read `quantised_x`, if the host has made it. The adapters read `x`.
    """
    if routing.tokens == 0:
        return
    if base.scales is not None and quantised_x is None:
        quantised_x = kernels.quantise_rows(x, fp8.group_columns(base, down=False))
    shrink_rows = kernels.shrink_rows
    order = kernels.sort_pairs(layer, routing, plan.rows, plan.sort_block)
    # Both shrinks stay alive to the end: a chained kernel may outlast the launch after it.
    shrunk_x = shrink_rows(layer, order, x, plan.shrink_gate_up, down=False)
    rounded = kernels.gate_up_rows(
        layer, base, order, quantised_x or x, shrunk_x, hidden, plan.gate_up
    )
    inputs = rounded or hidden
    if base.scales is not None and rounded is None:
        inputs = kernels.quantise_rows(hidden, fp8.group_columns(base, down=True))
    shrunk_hidden = shrink_rows(layer, order, hidden, plan.shrink_down, down=True, is_sorted=True)
    kernels.down_rows(layer, base, order, routing, inputs, shrunk_hidden, rows, plan.down)
    kernels.sum_rows(routing, rows, None, None, out)


def run_gemv(
    kernels: Kernels,
    plan: GemvPlan,
    layer: LoraLayer,
    base: BaseWeights,
    routing: Routing,
    x: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """The whole layer. FP8 weights meet unrounded inputs."""
    assert not layer.has_gains
    if routing.tokens:
        gate_up, shrunk = kernels.gate_up_pairs(layer, base, routing, x, plan.gate_up)
        hidden = x.new_empty((routing.pairs, layer.shape.width))
        partials = kernels.activate_pairs(layer, routing, gate_up, shrunk, hidden, plan.activate)
        kernels.down_pairs(layer, base, routing, hidden, partials, out, plan.down)


def compile_plan(
    plan: Plan, layer: LoraLayer, base: BaseWeights | None, slots: torch.Tensor
) -> None:
    """Run one token through `plan`. No kernel specialises on the batch, so none compiles later.

    The staged path needs no `base`.
    """
    shape = layer.shape
    new = partial(torch.zeros, dtype=shape.dtype, device=slots.device)
    experts = new((1, shape.top_k), dtype=torch.int32)
    routing = Routing(experts, new((1, shape.top_k), dtype=torch.float32), slots)
    x, out = new((1, shape.hidden)), new((1, shape.hidden))
    hidden, rows = new((shape.top_k, shape.width)), new((shape.top_k, shape.hidden))
    if isinstance(plan, FusedPlan):
        assert base is not None
        run_fused(TRITON, plan, layer, base, routing, x, hidden=hidden, rows=rows, out=out)
    elif isinstance(plan, GemvPlan):
        assert base is not None
        run_gemv(TRITON, plan, layer, base, routing, x, out)
    else:
        stages = begin_stages(TRITON, plan, layer, routing, x)
        stages.activate(new((shape.top_k, shape.activation.inputs * shape.width)), hidden)
        stages.total(rows, out)
