"""vLLM's modular MoE kernel with no engine around it, for benchmarks and tests."""

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

from moelora_kernels.moe.layer import BaseWeights, Routing
from moelora_patches.vllm.drivers.host_weights import HostWeights


class BareLayer:
    """Serves the base weights until `experts` is given a LoRA context, stock or ours.

    With `quantised`, it runs those weights, and `base` gives only the sizes and the dtype.
    """

    def __init__(
        self,
        base: BaseWeights,
        top_k: int,
        activation: str,
        *,
        weight_on_input: bool = False,
        quantised: HostWeights | None = None,
        **config: float,
    ) -> None:
        experts, hidden, width = base.down.shape
        if not is_workspace_manager_initialized():
            init_workspace_manager(base.down.device)
        moe_config = FusedMoEConfig(
            num_experts=experts,
            experts_per_token=top_k,
            hidden_dim=hidden,
            intermediate_size=width,
            num_local_experts=experts,
            num_logical_experts=experts,
            # The host refuses to configure ungated experts off a GPU, but runs them.
            activation=MoEActivation.SILU,
            device=base.down.device,
            routing_method=RoutingMethodType.Renormalize,
            moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=base.down.dtype,
            has_bias=base.down_bias is not None,
            **config,
        )
        moe_config.activation = self.activation = MoEActivation.from_str(activation)
        self.weights = quantised or HostWeights.plain(base)
        self.experts = self.weights.backend(moe_config, self.weights.config)
        self._kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), self.experts)
        self._weight_on_input = weight_on_input

    def __call__(
        self, x: torch.Tensor, routing: Routing, expert_map: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self._kernel.apply(
            hidden_states=x,
            w1=self.weights.gate_up,
            w2=self.weights.down,
            topk_weights=routing.weights,
            topk_ids=routing.experts,
            activation=self.activation,
            global_num_experts=len(self.weights.down if expert_map is None else expert_map),
            expert_map=expert_map,
            apply_router_weight_on_input=self._weight_on_input,
        )
