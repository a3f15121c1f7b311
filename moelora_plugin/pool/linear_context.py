"""The LoRA of one linear layer, for any host."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from moelora_kernels.kernel_set import Kernels
from moelora_kernels.launch.precompile import precompile
from moelora_kernels.launch.side_stream import LINEAR_SIDE
from moelora_kernels.launch.tiles import LinearPlan
from moelora_kernels.linear import linear_path
from moelora_kernels.linear.layer import LinearLora, LinearWeights, TokenGroups
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.adapters.shards.vectors import Vectors
from moelora_plugin.pool.contexts import LayerContext
from moelora_plugin.pool.derived import BaseLinear, Derived, derive_linear
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.linear_rule import (
    BATCH_SIZES,
    OWN_GEMM_SIZES,
    invariant_plans,
    linear_plan,
    own_gemm_plans,
)


def kernel_rows(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels take it. A copy only in an unusual layout."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)


def _window(rows: torch.Tensor, first: int, columns: int) -> torch.Tensor:
    return rows if rows.shape[1] == columns else rows.narrow(1, first, columns)


def _launch_all(calls: list[Callable[[], object]]) -> None:
    precompile(calls)
    for call in calls:
        call()


class ShardContext(LayerContext):
    """The place in the pool of any layer but the experts."""

    def __init__(
        self, layer: LinearLora, slicing: Slicing, token_slots: TokenSlots, kernels: Kernels
    ) -> None:
        super().__init__(token_slots, kernels)
        self._layer, self._slicing = layer, slicing
        self.device, self.needs_compiling = layer.arena.device, layer.arena.is_cuda

    def _has_work(self, x: torch.Tensor) -> bool:
        """A CUDA graph must also serve later adapters."""
        has_work = bool(self.token_slots.adapters)
        if not (has_work and self.is_adapted):
            may_have = has_work or not self.has_graphs_without_adapters
            has_work = may_have and x.is_cuda and torch.cuda.is_current_stream_capturing()
        return has_work and self.is_served

    def _check_rows(self, rows: int) -> None:
        if self.is_adapted and self.token_slots.adapters:
            self.token_slots.check(rows)

    def derive(self, slot: int, by_slice: Mapping[int, Vectors]) -> Derived:
        """For a layer that takes vectors."""
        raise NotImplementedError


class LinearContext(ShardContext):
    """A linear layer's LoRA, around the host's GEMM."""

    base: BaseLinear  # the host's layer gives it
    host_gemm: Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]  # of x and the bias
    has_bias_inside = True  # of what the GEMM returns, or else the host adds it later

    def __init__(
        self, layer: LinearLora, slicing: Slicing, token_slots: TokenSlots, kernels: Kernels
    ) -> None:
        super().__init__(layer, slicing, token_slots, kernels)
        self._outputs, self.is_reduced = sum(layer.shape.outputs), slicing.is_reduced
        self._shrunk_from = 0  # the address of the last input
        self._use_plans([linear_plan(layer, size) for size in BATCH_SIZES])
        self._own_plans: list[LinearPlan] = []
        self._is_invariant = False

    def _use_plans(self, plans: list[LinearPlan]) -> None:
        """One for each of `BATCH_SIZES`."""
        self._plans, one = plans, torch.empty(1, device="meta")
        self._shrunk_rows = {p.splits: linear_path.new_shrunk(self._layer, p, one) for p in plans}

    def make_invariant(self) -> None:
        self._use_plans(invariant_plans(self._layer))
        self._is_invariant = True

    def allow_own_gemm(self, weights: Callable[[], LinearWeights]) -> bool:
        """Whether `run` will replace the host's GEMM in small batches."""
        shape, first = self._layer.shape, weights()
        is_whole = first.values.shape == (self._outputs, shape.inputs) and not self.is_reduced
        if is_whole and not self._is_invariant:
            self._weights, is_fp8 = weights, first.scales is not None
            self._own_plans = own_gemm_plans(self._layer, is_fp8)
            self._use_plans([linear_plan(self._layer, size, is_fp8) for size in BATCH_SIZES])
        return bool(self._own_plans)

    def derive(self, slot: int, by_slice: Mapping[int, Vectors]) -> Derived:
        first = self._slicing.first_output
        return derive_linear(self._layer, slot, by_slice, self.base, first, self.has_bias_inside)

    def _groups(self, rows: int) -> TokenGroups:
        """A host whose layers may get a share of the batch says which."""
        return self.token_slots.groups

    def _plan(self, x: torch.Tensor) -> LinearPlan | None:
        """None for a batch with nothing to add."""
        if not (self._has_work(x) and (tokens := x.numel() // x.shape[-1])):
            return None
        self._check_rows(tokens * self._groups(tokens).share[1])
        return self._plans[bisect.bisect_left(BATCH_SIZES, tokens, hi=len(BATCH_SIZES) - 1)]

    def run(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """The whole layer."""
        self.has_bias_inside = bias is not None
        size = bisect.bisect_left(OWN_GEMM_SIZES, x.numel() // x.shape[-1])
        if self._own_plans and x.dtype == self._layer.shape.dtype:
            if self.needs_compiling and x.numel():
                self._compile_own_gemm(x, bias)
            elif size < len(self._own_plans) and self._plan(x):
                rows = x.reshape(-1, x.shape[-1]).contiguous()
                if self.on_call:
                    self.on_call(len(rows))
                out = self._multiply(self._own_plans[size], self._groups(len(rows)), rows, bias)
                return out.view(*x.shape[:-1], -1)
        begun = self.begin(x)
        out = self.host_gemm(x, bias)
        self.finish(begun, x, out)
        return out

    def _multiply(
        self, plan: LinearPlan, groups: TokenGroups, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        weights = self._weights()
        return linear_path.multiply(self.kernels, plan, self._layer, groups, x, weights, bias)

    def begin(self, x: torch.Tensor) -> torch.Tensor | None:
        """Before the GEMM: a shrink that runs beside it. Any other costs the CPU less after it."""
        if (plan := self._plan(x)) and plan.overlap:
            self._shrunk_from = x.data_ptr()
            return self._shrink(plan, x)
        return None

    def finish(self, begun: torch.Tensor | None, x: torch.Tensor, out: torch.Tensor) -> None:
        """`begun` may be a view of the first element of what `begin` returned."""
        if self.on_call:
            self.on_call(x.numel() // x.shape[-1])
        if self.needs_compiling and x.numel():
            self._compile(kernel_rows(x), kernel_rows(out))
        if not (plan := self._plan(x)):
            return
        rows = kernel_rows(out)
        groups = self._groups(len(rows))
        if begun is None or not plan.overlap:
            shrunk = self._shrink(plan, x)
        else:
            row = self._shrunk_rows[plan.splits]
            shrunk = begun.as_strided((rows.shape[0], *row.shape[1:]), row.stride())
            if x.data_ptr() != self._shrunk_from:
                # The compiler gave each op its own copy of x, and may have reused the first early.
                self._shrink(plan, x, into=shrunk)
        if self.is_reduced:
            if plan.overlap:
                LINEAR_SIDE.join(x.device)
            shrunk = self._reduce(shrunk)
        linear_path.expand(self.kernels, plan, self._layer, groups, shrunk, self._own_outputs(rows))
        if rows is not out and rows.data_ptr() != out.data_ptr():
            out.copy_(rows.view_as(out))

    def _shrink(
        self, plan: LinearPlan, x: torch.Tensor, into: torch.Tensor | None = None
    ) -> torch.Tensor:
        layer, rows = self._layer, kernel_rows(x)
        groups = self._groups(len(rows))
        shrunk = linear_path.new_shrunk(layer, plan, rows) if into is None else into
        linear_path.shrink(self.kernels, plan, layer, groups, self._own_inputs(rows), shrunk)
        if plan.overlap and rows.data_ptr() != x.data_ptr():
            LINEAR_SIDE.join(x.device)  # before the copy is freed
        return shrunk

    def _reduce(self, shrunk: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, for a host whose slicing `is_reduced`."""
        raise NotImplementedError

    def _own_inputs(self, rows: torch.Tensor) -> torch.Tensor:
        return _window(rows, self._slicing.first_input, self._layer.shape.inputs)

    def _own_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        return _window(rows, self._slicing.first_output, self._outputs)

    def _compile(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """Launch every plan on no token, in the host's first run at start.

        Only a real call shows the dtypes and row strides, which the kernels are compiled for.
        """
        layer, nobody = self._layer, self._nobody(len(x))
        x, out = self._own_inputs(x)[:1], self._own_outputs(out)[:1]

        def launch(plan: LinearPlan) -> None:
            shrunk = linear_path.new_shrunk(layer, plan, x)
            linear_path.shrink(self.kernels, plan, layer, nobody, x, shrunk)
            linear_path.expand(self.kernels, plan, layer, nobody, shrunk, out)

        _launch_all([partial(launch, plan) for plan in self._plans])
        self.needs_compiling = False

    def _compile_own_gemm(self, x: torch.Tensor, bias: torch.Tensor | None) -> None:
        nobody, row = self._nobody(x.numel() // x.shape[-1]), x.new_zeros((1, x.shape[-1]))
        _launch_all([partial(self._multiply, plan, nobody, row, bias) for plan in self._own_plans])

    def _nobody(self, rows: int) -> TokenGroups:
        groups = self._groups(rows)
        return replace(groups, bounds=torch.zeros_like(groups.bounds))
