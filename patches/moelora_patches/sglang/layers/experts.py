"""LoRA on a FusedMoE. Routing comes from outside the layer, and the experts run on our GEMMs."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

from moelora_kernels.launch.tiles import FusedPlan, GemvPlan
from moelora_kernels.moe.layer import (
    Activation,
    BaseWeights,
    Fp8Scales,
    LayerShape,
    Routing,
    WeightKind,
)
from moelora_kernels.moe.paths import run_fused, run_gemv
from moelora_patches.sglang.layers.support import check_experts
from moelora_plugin import settings
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.pool.contexts import ExpertContext

# Off CUDA, these families multiply the layer's output by the routed scale themselves.
_SCALED_OUTSIDE = ("glm4_moe", "glm4_moe_lite", "deepseek_v2", "deepseek_v3", "kimi_k2")


def _activation(config: Any) -> Activation:
    if config.gemm1_alpha is None:
        return Activation(config.activation)
    limit, is_interleaved = config.gemm1_clamp_limit, config.gate_up_interleaved
    return Activation(interleaved=is_interleaved, limit=limit, alpha=config.gemm1_alpha, beta=1.0)


def _scales(host: Any) -> Fp8Scales | None:
    if host.w2_weight.itemsize > 1:
        return None
    held = host.quant_method.get_triton_quant_info(host)
    return Fp8Scales.of(held.w13_scale, held.w2_scale, held.block_shape, len(host.w2_weight))


class Experts:
    def __init__(self, host: Any, model_config: Any, dtype: torch.dtype) -> None:
        check_experts(host)
        self._host, config = host, host.moe_runner_config
        (experts, hidden, width), activation = host.w2_weight.shape, _activation(config)
        top_k = config.top_k or model_config.num_experts_per_tok  # 0.5 omits OLMoE's
        sizes, is_int8 = (experts, top_k, hidden, width), settings.has_int8_experts()
        weights: WeightKind = "plain"
        if (scales := self.base_weights.scales) is not None:
            weights = "fp8_block" if scales.block else "fp8"
        self.shape = LayerShape(*sizes, dtype, activation, weights=weights, int8_factors=is_int8)
        # Not from the weights, which the host may pad.
        whole_width = getattr(model_config, "moe_intermediate_size", 0)
        whole_width = whole_width or model_config.intermediate_size
        shared = host.num_fused_shared_experts  # every rank has it, after its routed ones
        routed, own, family = host.num_experts - shared, experts - shared, model_config.model_type
        self.has_shared_expert = bool(shared)
        self.geometry = ExpertGeometry(routed, hidden, whole_width, activation, family=family)
        first, stride = host.moe_ep_rank * own, whole_width // host.moe_tp_size
        held = [*range(first, first + own), *range(routed, routed + shared)]
        self.shard = ExpertShard(
            *(experts, hidden, width, activation.gated),
            local_expert={expert: local for local, expert in enumerate(held)},
            columns=slice(host.moe_tp_rank * stride, (host.moe_tp_rank + 1) * stride),
            is_int8=is_int8,
        )
        is_on_cuda = torch.version.cuda and torch.cuda.is_available()  # as the host decides it
        is_scaled_outside = family in _SCALED_OUTSIDE and not is_on_cuda
        is_left_to_host = is_scaled_outside or host.should_fuse_routed_scaling_factor_in_topk
        # On a fused shared expert too: the host has divided its routing weight by the scale.
        self._scale = 1.0 if is_left_to_host else config.routed_scaling_factor or 1.0

    @property
    def base_weights(self) -> BaseWeights:
        host = self._host
        first, second = (getattr(host, f"{name}_weight_bias", None) for name in ("w13", "w2"))
        return BaseWeights(host.w13_weight, host.w2_weight, first, second, _scales(host))

    def bind(self, context: ExpertContext) -> None:
        host_core, tokens = self._host.run_moe_core, context.token_slots

        def run_moe_core(dispatch_output: Any) -> Any:
            x, choice = dispatch_output.hidden_states, dispatch_output.topk_output
            if context.on_call:
                context.on_call(x.shape[0])
            # One CUDA graph serves batches with and without adapters.
            has_work = tokens.adapters or context.runs_without_adapters
            has_work = has_work or (x.is_cuda and torch.cuda.is_current_stream_capturing())
            if not (has_work and x.shape[0]):
                return host_core(dispatch_output=dispatch_output)
            weights = choice.topk_weights.float().contiguous()
            routing = Routing(
                choice.topk_ids.int().contiguous(),  # the dispatcher has made them this rank's
                weights if self._scale == 1 else weights * self._scale,
                tokens.slots,
            )
            plan, x = context.plans[x.shape[0]], x.contiguous()
            batch, out = (context.layer, self.base_weights, routing, x), torch.empty_like(x)
            if isinstance(plan, GemvPlan):
                run_gemv(context.kernels, plan, *batch, out)
            else:
                assert isinstance(plan, FusedPlan)
                hidden = x.new_empty((routing.pairs, self.shape.width))
                rows = x.new_empty((routing.pairs, self.shape.hidden))
                run_fused(context.kernels, plan, *batch, hidden=hidden, rows=rows, out=out)
            return StandardCombineInput(hidden_states=out)

        self._host.run_moe_core = run_moe_core
