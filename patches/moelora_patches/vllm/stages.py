"""Decorators for the `apply`, `activation` and `moe_sum` of vLLM's TritonExperts.

They act only on experts whose LoRA context is ours, and pass all others through.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from moelora_kernels.layer import BaseWeights, LoraLayer, Routing
from moelora_kernels.paths import Kernels, StagedPass, begin_stages, run_fused
from moelora_kernels.tiles import FusedPlan, Plan
from moelora_patches.patching import HostMethod
from moelora_plugin.plans import PlanTable
from moelora_plugin.token_slots import TokenSlots


@dataclass
class ExpertContext:
    """Stands where the host keeps its MoELoRAContext, so it survives a rebuild of the kernel."""

    layer: LoraLayer
    token_slots: TokenSlots
    plans: PlanTable | dict[int, Plan]  # by token count
    kernels: Kernels
    original_hidden_states: torch.Tensor | None = None  # the host writes this


def _routing(context: ExpertContext, call: dict[str, Any]) -> Routing:
    experts, expert_map = call["topk_ids"].to(torch.int32), call["expert_map"]
    if expert_map is not None:
        experts = torch.where(experts >= 0, expert_map[experts], -1).to(torch.int32)
    weights = call["topk_weights"].float()
    return Routing(experts.contiguous(), weights.contiguous(), context.token_slots.slots)


def _scratch(workspace: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return workspace.view(-1)[: rows * columns].view(rows, columns)


def _apply_fused(
    experts: Any, context: ExpertContext, plan: FusedPlan, call: dict[str, Any]
) -> None:
    routing, shape = _routing(context, call), context.layer.shape
    run_fused(
        context.kernels,
        plan,
        context.layer,
        BaseWeights(call["w1"], call["w2"], experts.w1_bias, experts.w2_bias),
        routing,
        call["hidden_states"].contiguous(),
        # The output may alias workspace13, so the rows that the sum reads go in the other.
        hidden=_scratch(call["workspace13"], routing.pairs, shape.width),
        rows=_scratch(call["workspace2"], routing.pairs, shape.hidden),
        out=call["output"],
    )


def decorate_apply(host_apply: HostMethod) -> HostMethod:
    def run_host(experts: Any, stages: StagedPass | None, call: dict[str, Any]) -> None:
        # With no context, the host runs its base path and makes no LoRA call of its own.
        context, experts._lora_context = experts._lora_context, None
        experts._moelora_stages = stages
        try:
            host_apply(experts, **call)
        finally:
            experts._lora_context, experts._moelora_stages = context, None

    @functools.wraps(host_apply)
    def apply(experts: Any, *positional: Any, **call: Any) -> Any:
        context = experts._lora_context
        if not isinstance(context, ExpertContext):
            return host_apply(experts, *positional, **call)
        if positional or experts.post_gemm2_hook is not None:
            raise NotImplementedError(
                "This model drives its experts in a way that moelora cannot add LoRA to. "
                "Serve it without --enable-lora."
            )
        x = call["hidden_states"]
        # The host captures separate CUDA graphs with and without adapters, so this may branch.
        if not context.token_slots.any_adapter or len(x) == 0:
            return run_host(experts, None, call)
        plan = context.plans[len(x)]
        if isinstance(plan, FusedPlan):
            return _apply_fused(experts, context, plan, call)
        stages = begin_stages(context.kernels, plan, context.layer, _routing(context, call), x)
        run_host(experts, stages, call)
        if not stages.finished:
            raise RuntimeError("vLLM skipped its moe_sum stage, which would drop the adapters.")
        return None

    return apply


def decorate_activation(host_activation: HostMethod) -> HostMethod:
    @functools.wraps(host_activation)
    def activation(
        experts: Any, activation: Any, output: torch.Tensor, input: torch.Tensor, **options: Any
    ) -> None:
        if (stages := getattr(experts, "_moelora_stages", None)) is None:
            host_activation(experts, activation, output, input, **options)
        else:
            stages.activate(input, output)

    return activation


def decorate_moe_sum(host_moe_sum: HostMethod) -> HostMethod:
    @functools.wraps(host_moe_sum)
    def moe_sum(
        experts: Any, input: torch.Tensor, output: torch.Tensor, *routing: Any, **named: Any
    ) -> None:
        if (stages := getattr(experts, "_moelora_stages", None)) is None:
            host_moe_sum(experts, input, output, *routing, **named)
        else:
            stages.total(input, output)

    return moe_sum
