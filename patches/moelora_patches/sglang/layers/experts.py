"""LoRA on a FusedMoE. Routing comes from outside the layer. Our GEMMs run what they can read."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.runtime_context import get_parallel

from moelora_kernels.launch.tiles import SortedPlan, StagedPlan
from moelora_kernels.moe.layer import (
    Activation,
    BaseWeights,
    Fp8Scales,
    LayerShape,
    Routing,
    WeightKind,
)
from moelora_kernels.moe.paths import begin_stages
from moelora_patches.sglang.layers import ops, packed
from moelora_patches.sglang.layers.support import check_experts, runner_of
from moelora_plugin import settings
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.pool.contexts import ExpertContext
from moelora_plugin.pool.whole_layer import run_whole_layer

# Off CUDA, these families multiply the layer's output by the routed scale themselves.
_SCALED_OUTSIDE = ("glm4", "glm_moe", "deepseek", "kimi_k2")
# Of the host's output. They lie between rounding and a wrong scale or activation.
_TOLERANCE, _FP8_TOLERANCE = 0.05, 0.25
_MXFP4_BLOCK = 32
_ROUNDING_NEAR_ZERO = 1e-6
_RANDOM_ROWS = 16


def _activation(config: Any) -> Activation:
    """As the host's Triton runner reads its config."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.activation == "situ":
        return Activation("situ", limit=limit, alpha=4.0 if alpha is None else alpha)
    if alpha is not None:
        return Activation("silu", True, config.gate_up_interleaved, limit, alpha, beta=1.0)
    if limit is not None:
        return Activation("silu_step", limit=limit)
    limit = config.swiglu_limit if config.activation == "silu" and config.is_gated else None
    return Activation(config.activation, config.is_gated, limit=limit or None)


def _rms(values: torch.Tensor) -> float:
    return values.float().square().mean().sqrt().item()


def _scales(host: Any) -> Fp8Scales | None:
    if host.w2_weight.itemsize > 1:
        return None
    held = host.quant_method.get_triton_quant_info(host)
    return Fp8Scales.of(held.w13_scale, held.w2_scale, held.block_shape, len(host.w2_weight))


def _host_gemms(host: Any) -> packed.HostGemms | None:
    """None if ours can read the weights."""
    if runner_of(host) == "marlin":
        return packed.Marlin(host)
    held = host.quant_method.get_triton_quant_info(host)
    if held.w2_scale is None:
        return None
    steps, sizes = held.block_shape or (), held.w2_weight.shape[1:]
    is_dynamic_fp8 = held.use_fp8_w8a8 and held.a13_scale is None
    if is_dynamic_fp8 and not any(size % step for size in sizes for step in steps):
        return packed.Triton(host) if getattr(held, "w2_block_shape", None) else None
    return packed.Triton(host)


class Experts:
    is_compared = has_met_rows = differs_from_host = False  # in the start-up check

    def __init__(self, host: Any, model_config: Any, dtype: torch.dtype) -> None:
        check_experts(host)
        self.host, config = host, host.moe_runner_config
        self._gemms, activation = _host_gemms(host), _activation(config)
        experts, hidden, width = self._gemms.sizes if self._gemms else host.w2_weight.shape
        top_k = config.top_k or model_config.num_experts_per_tok  # 0.5 omits OLMoE's
        sizes, is_int8 = (experts, top_k, hidden, width), settings.has_int8_experts()
        weights: WeightKind = "packed" if self._gemms else "plain"
        if not self._gemms and (scales := _scales(host)) is not None:
            weights = "fp8_block" if scales.block else "fp8"
        # For Marlin, the host parts GPT-OSS's gate and up rows.
        as_held = (
            replace(activation, interleaved=False) if runner_of(host) == "marlin" else activation
        )
        self.shape = LayerShape(
            *sizes, dtype, as_held, config.apply_router_weight_on_input, weights, is_int8
        )
        # Not from the weights, which the host may pad.
        whole_width = getattr(model_config, "moe_intermediate_size", 0)
        whole_width = whole_width or getattr(model_config, "intermediate_size", None)
        if not isinstance(whole_width, int) or whole_width > width * host.moe_tp_size:
            whole_width = width * host.moe_tp_size  # the config has it in another form
        shared = host.num_fused_shared_experts  # every rank has it, after its routed ones
        routed, own, family = host.num_experts - shared, experts - shared, model_config.model_type
        self.has_shared_expert = bool(shared)
        self.geometry = ExpertGeometry(routed, host.hidden_size, whole_width, activation, family)
        first, stride = host.moe_ep_rank * own, whole_width // host.moe_tp_size
        if family == "gpt_oss" and type(host.quant_method).__name__ == "Mxfp4MoEMethod":
            stride += -stride % _MXFP4_BLOCK  # its loader gives whole blocks, and the last fewer
        held = [*range(first, first + own), *range(routed, routed + shared)]
        self.shard = ExpertShard(
            *(experts, hidden, width, activation.gated),
            local_expert={expert: local for local, expert in enumerate(held)},
            columns=slice(host.moe_tp_rank * stride, (host.moe_tp_rank + 1) * stride),
            is_int8=is_int8,
        )
        is_on_cuda = torch.version.cuda and torch.cuda.is_available()  # as the host decides it
        is_scaled_outside = family.startswith(_SCALED_OUTSIDE) and not is_on_cuda
        is_left_to_host = is_scaled_outside or host.should_fuse_routed_scaling_factor_in_topk
        # On a fused shared expert too: the host has divided its routing weight by the scale.
        self._scale = 1.0 if is_left_to_host else config.routed_scaling_factor or 1.0

    @property
    def base_weights(self) -> BaseWeights | None:
        if self._gemms:
            return None
        host = self.host
        first, second = (getattr(host, f"{name}_weight_bias", None) for name in ("w13", "w2"))
        return BaseWeights(host.w13_weight, host.w2_weight, first, second, _scales(host))

    def dora_fault(self, is_invariant: bool) -> str | None:
        """Why these experts cannot take DoRA, with the remedy."""
        if (base := self.base_weights) is None:
            return f"It needs the experts' weights, which only SGLang's kernels can read. {MERGE}"
        if base.down_bias is not None or is_invariant:
            return f"moelora has none for experts with biases, or in deterministic mode. {MERGE}"
        if self.shape.int8_factors:
            return f"Unset {settings.EXPERT_BITS}."
        if settings.serves_expert_dora(default=cuda_graph_fully_disabled()):
            return None
        return f"Set {settings.EXPERT_DORA}=1, at a cost to every adapter in SGLang's CUDA graphs."

    def sum_over_width(self, partial: torch.Tensor) -> torch.Tensor:
        is_split = self.host.moe_tp_size > 1
        return get_parallel().moe_tp_group.all_reduce(partial) if is_split else partial

    def _run(
        self, context: ExpertContext, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        weights = weights.float().contiguous()
        routing = Routing(
            experts.int().contiguous(),  # the dispatcher has made them this rank's
            weights if self._scale == 1 else weights * self._scale,
            context.token_slots.slots,
        )
        if self.shape.weight_on_input:
            x = x * weights.to(x.dtype)
        kernels, plan, layer = context.kernels, context.plans[x.shape[0]], context.layer
        if (base := self.base_weights) is not None:
            return run_whole_layer(kernels, plan, layer, base, routing, x.contiguous())
        assert self._gemms and isinstance(plan, StagedPlan | SortedPlan)
        padding = self.shape.hidden - x.shape[1]
        padded = torch.nn.functional.pad(x, (0, padding)) if padding else x.contiguous()
        out = self._gemms.run(begin_stages(kernels, plan, layer, routing, padded))
        return out[:, : x.shape[1]].contiguous()

    def _compare(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        is_rounded = self._gemms.rounds_inputs if self._gemms else self.shape.is_fp8
        share = _FP8_TOLERANCE if is_rounded else _TOLERANCE
        self.differs_from_host |= _rms(ours - theirs) > share * _rms(theirs) + _ROUNDING_NEAR_ZERO
        # Where only one has them, NaNs pass the test above.
        self.differs_from_host |= bool((ours.isnan() & theirs.isfinite()).any())

    @torch.no_grad()
    def run_on_random_rows(self, device: torch.device) -> None:
        """For the comparison, if the dummy steps have failed or have brought only zeros."""
        seed, sizes = (
            torch.Generator().manual_seed(0),
            (self.geometry.hidden, self.host.num_experts),
        )
        x, scores = (torch.randn(_RANDOM_ROWS, size, generator=seed).to(device) for size in sizes)
        weights, experts = scores.sigmoid().topk(self.shape.top_k)
        routed = StandardTopKOutput(weights, experts.int(), scores)
        self.host.run_moe_core(self.host.dispatcher.dispatch(x.to(self.shape.dtype), routed))

    def bind(self, context: ExpertContext) -> None:
        host_core, tokens = self.host.run_moe_core, context.token_slots

        @ops.computing
        def run_compiled(x: torch.Tensor, *choice: torch.Tensor) -> torch.Tensor:
            """The host compiles only for its graphs, which always hold our experts."""
            if context.on_call:
                context.on_call(x.shape[0])
            return self._run(context, x, *choice)

        def run_moe_core(dispatch_output: Any) -> Any:
            x, routed = dispatch_output.hidden_states, dispatch_output.topk_output
            choice = routed.topk_ids, routed.topk_weights
            if torch.compiler.is_compiling():
                return StandardCombineInput(hidden_states=run_compiled(x, *choice))
            if context.on_call:
                context.on_call(x.shape[0])
            if self.is_compared:
                self.has_met_rows |= bool(x.any())
                ours = self._run(context, x, *choice)  # first, since the host overwrites x
                answer = host_core(dispatch_output=dispatch_output)
                self._compare(ours, answer.hidden_states[:, : x.shape[1]])
                return answer
            # One CUDA graph serves batches with and without adapters.
            has_work = tokens.adapters or context.runs_without_adapters
            has_work = has_work or (x.is_cuda and torch.cuda.is_current_stream_capturing())
            if not (has_work and x.shape[0] and context.is_served):
                return host_core(dispatch_output=dispatch_output)
            return StandardCombineInput(hidden_states=self._run(context, x, *choice))

        self.host.run_moe_core = run_moe_core
