"""Decorators for the dispatch, and the `apply`, `activation` and `moe_sum` of vLLM's backends.

They act only on experts whose LoRA context is ours, and pass all others through.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

from moelora_kernels.launch.tiles import FusedPlan, GemvPlan, SortedPlan
from moelora_kernels.moe.layer import Fp8Rows, Routing
from moelora_kernels.moe.paths import begin_stages, run_fused, run_gemv
from moelora_patches.patching import HostMethod
from moelora_patches.vllm.layers.backends.interface import DrivenBackend
from moelora_patches.vllm.layers.backends.triton import readable_weights
from moelora_patches.vllm.layers.dispatch import DispatchedSlots, GatheredSlots
from moelora_plugin.pool import contexts


class ExpertContext(contexts.ExpertContext):
    """Stands where the host keeps its MoELoRAContext, so it survives a rebuild of the kernel."""

    gathered: GatheredSlots | None = None
    original_hidden_states: torch.Tensor | None = None  # the host writes this
    aux_stream: None = None  # the host reads this


def _routing(experts: Any, context: ExpertContext, call: dict[str, Any]) -> Routing:
    slots = context.gathered.take() if context.gathered else context.token_slots.slots
    if isinstance(context.gathered, DispatchedSlots):  # padding may have an id past the last
        ids = call["topk_ids"]
        call = call | {"topk_ids": ids.where(ids < len(call["expert_map"]), -1)}
    return experts._moelora_backend.routing(call, slots)


def _quantises_late(experts: Any) -> bool:
    """In `apply`, as it does with tokens that it has gathered from other ranks."""
    return experts.quant_config.quant_dtype is not None and experts.expects_unquantized_inputs


def _unquantised_input(context: ExpertContext, call: dict[str, Any]) -> torch.Tensor:
    if (given := call["hidden_states"]).itemsize > 1:
        return given.contiguous()
    if (x := context.original_hidden_states) is None or len(x) != len(given):
        raise RuntimeError("vLLM did not keep the unquantised input that the adapters need.")
    # The host keeps its input from before it applies the router weight.
    is_weighted = context.layer.shape.weight_on_input
    return (x * call["topk_weights"].to(x.dtype) if is_weighted else x).contiguous()


def _quantised_input(experts: Any, call: dict[str, Any]) -> Fp8Rows:
    values, scales = call["hidden_states"], call["a1q_scale"]
    if values.itemsize > 1:
        scheme = experts.quant_dtype, experts.per_act_token_quant, experts.block_shape
        values, scales = moe_kernel_quantize_input(values, experts.a1_scale, *scheme)
    return Fp8Rows(values, torch.atleast_2d(scales))


def _scratch(workspace: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return workspace.view(-1)[: rows * columns].view(rows, columns)


def _apply_fused(
    experts: Any, context: ExpertContext, plan: FusedPlan, call: dict[str, Any]
) -> None:
    routing, shape = _routing(experts, context, call), context.layer.shape
    quantised_x = _quantised_input(experts, call) if shape.is_fp8 else None
    run_fused(
        context.kernels,
        plan,
        context.layer,
        readable_weights(experts, call["w1"], call["w2"]),
        routing,
        _unquantised_input(context, call),
        # The output may alias workspace13, so the rows that the sum reads go in the other.
        hidden=_scratch(call["workspace13"], routing.pairs, shape.width),
        rows=_scratch(call["workspace2"], routing.pairs, shape.hidden),
        out=call["output"],
        quantised_x=quantised_x,
    )


def _has_work(context: ExpertContext, tokens: int) -> bool:
    """A host that captures separate CUDA graphs with and without adapters lets this branch."""
    if not (tokens and context.is_served):
        return False
    if context.gathered:  # other ranks' tokens may have adapters where ours have none
        return True
    if context.token_slots.adapters:
        context.token_slots.check(tokens)
        return True
    if context.runs_without_adapters:
        return True
    return not context.has_graphs_without_adapters and torch.cuda.is_current_stream_capturing()


def _is_grouped(experts: Any, context: ExpertContext, call: dict[str, Any]) -> bool:
    if not experts._moelora_backend.groups_rows(experts, call):
        return False
    is_sorted = context.is_served and isinstance(context.plans[len(call["topk_ids"])], SortedPlan)
    return is_sorted and not context.layer.has_gains


def decorate_apply(host_apply: HostMethod) -> HostMethod:
    def run_host(experts: Any, stages: Any, call: dict[str, Any]) -> Any:
        context, experts._moelora_stages = experts._lora_context, stages
        # With no context the host runs its fastest path, but on block FP8 that has no
        # activation stage. It also decides by the context whether the input is quantised yet.
        is_late = context.gathered is not None and _quantises_late(experts)
        if not is_late and (stages is None or not context.layer.shape.is_fp8):
            experts._lora_context = None
        try:
            return host_apply(experts, **call)
        finally:
            experts._lora_context, experts._moelora_stages = context, None

    @functools.wraps(host_apply)
    def apply(experts: Any, *positional: Any, **call: Any) -> Any:
        context = experts._lora_context
        if not isinstance(context, ExpertContext):
            return host_apply(experts, *positional, **call)
        if positional or getattr(experts, "post_gemm2_hook", None) is not None:
            raise NotImplementedError(
                "This model drives its experts in a way that moelora cannot add LoRA to. "
                "Serve it without --enable-lora."
            )
        tokens, shape = len(call["hidden_states"]), context.layer.shape
        if context.on_call:
            context.on_call(context.gathered.rows if context.gathered else tokens)
        is_grouped = _is_grouped(experts, context, call)
        if not (_has_work(context, tokens) or is_grouped):
            return run_host(experts, None, call)
        plan = context.plans[tokens]
        if isinstance(plan, FusedPlan):
            return _apply_fused(experts, context, plan, call)
        x, routing = _unquantised_input(context, call), _routing(experts, context, call)
        if isinstance(plan, GemvPlan):
            base = readable_weights(experts, call["w1"], call["w2"])
            return run_gemv(context.kernels, plan, context.layer, base, routing, x, call["output"])
        if shape.is_fp8 and call["expert_map"] is not None:
            # We skip the rows of other ranks' experts, yet a tensor-wide scale spans them.
            _scratch(call["workspace13"], routing.pairs, shape.width).zero_()
        stages = begin_stages(context.kernels, plan, context.layer, routing, x, is_grouped)
        if isinstance(backend := experts._moelora_backend, DrivenBackend):
            return backend.run(experts, stages, call)
        run_host(experts, stages, call)
        if not stages.finished:
            raise RuntimeError("vLLM skipped its moe_sum stage, which would drop the adapters.")
        return None

    return apply


def decorate_prepare(host_prepare: HostMethod) -> HostMethod:
    @functools.wraps(host_prepare)
    def _prepare(kernel: Any, x: Any, weights: Any, ids: Any, *rest: Any) -> Any:
        context: Any = getattr(kernel.fused_experts, "_lora_context", None)
        if not isinstance(slots := getattr(context, "gathered", None), DispatchedSlots):
            return host_prepare(kernel, x, weights, ids, *rest)
        if context.on_call:  # if no row arrives, the host does not call its experts
            context.on_call(len(x))
        _, expert_map, _ = rest
        return slots.send(
            lambda *rows: host_prepare(kernel, *rows, *rest), x, weights, ids, expert_map
        )

    return _prepare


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


def decorate_stock_lora(host_lora: HostMethod) -> HostMethod:
    @functools.wraps(host_lora)
    def add_lora(experts: Any, lora_context: Any, **call: Any) -> Any:
        if isinstance(lora_context, ExpertContext):
            return None, None, None, None  # what the first call hands on to the second
        return host_lora(experts, lora_context, **call)

    return add_lora
