"""Our fused-MoE LoRA layers. They own no weights: the manager binds them to the pool.

vLLM tells its MoE wrappers apart by class name, so these keep the stock names.
"""

from typing import Any

from torch import nn
from vllm.lora import layers as stock

from moelora_kernels.layer import BaseWeights, LayerShape
from moelora_patches.vllm.backends import padded_sizes, readable_weights, weight_kind
from moelora_patches.vllm.stages import ExpertContext
from moelora_patches.vllm.support import check_supported, describe_activation
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.packing import LayerShard

_MXFP4_BLOCK = 32
_NO_SLOT_WEIGHTS = "moelora's pool holds expert adapters. Load them through the LoRA manager."


class PooledMoELayer(stock.FusedMoEWithLoRA):
    def __init__(self, base_layer: Any) -> None:
        check_supported(base_layer)
        super().__init__(base_layer)

    def _ep_check(self) -> None:
        """Shards follow the expert map, in any placement. No layout that we serve moves tokens."""

    def create_lora_weights(
        self, max_loras: int, lora_config: Any, model_config: Any = None
    ) -> None:
        routed, config = self.base_layer.routed_experts, self.moe_config
        host_experts, experts = self._moe_kernel.fused_experts, len(routed.w2_weight)
        hidden, width = padded_sizes(host_experts, routed.w13_weight, routed.w2_weight)
        weights = weight_kind(host_experts)
        assert weights is not None  # or __init__ would have refused
        activation = describe_activation(routed.activation, host_experts.activation_config)
        self.shape = LayerShape(
            experts,
            config.experts_per_token,
            hidden,
            width,
            routed.w2_weight.dtype if weights == "plain" else config.in_dtype,
            activation,
            routed.apply_router_weight_on_input,
            weights,
        )
        stride = config.intermediate_size_per_partition_unpadded
        self.geometry = ExpertGeometry(
            config.num_logical_experts,
            config.hidden_dim_unpadded,
            stride * self.tp_size,
            activation,
            family=getattr(model_config, "model_type", ""),
        )
        if self.geometry.family == "gpt_oss" and host_experts.quant_config.use_mxfp4_w4a16:
            # Its loader gives each rank whole blocks, and the last rank what is left.
            stride = -(-stride // _MXFP4_BLOCK) * _MXFP4_BLOCK
        places = range(experts) if routed.expert_map is None else routed.expert_map.tolist()
        self.shard = LayerShard(
            experts,
            hidden,
            width,
            activation.gated,
            local_expert={expert: local for expert, local in enumerate(places) if local >= 0},
            columns=slice(self.tp_rank * stride, (self.tp_rank + 1) * stride),
        )

    @property
    def base_weights(self) -> BaseWeights | None:
        if self.shape.weights == "packed":
            return None
        routed = self.base_layer.routed_experts
        return readable_weights(self._moe_kernel.fused_experts, routed.w13_weight, routed.w2_weight)

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper

    def bind(self, context: ExpertContext) -> None:
        self._moe_kernel.fused_experts.set_lora_context(context)
        # The host hangs a wrapped router on this wrapper, but the runner calls its own
        # attribute, which would drop router LoRA.
        for name, child in list(self._modules.items()):
            if name != "base_layer" and isinstance(child, stock.BaseLayerWithLoRA):
                setattr(self.base_layer, name, child)

    def bypassed_modules(self) -> list[nn.Module]:
        """Routers whose weights the runner reads directly, so that LoRA cannot reach them."""
        runner = self.base_layer
        return [runner.gate, runner.shared_expert_gate] if runner._fse_fuse_gate else []

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)

    def reset_lora(self, index: int) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)


class FusedMoEWithLoRA(PooledMoELayer):
    """Takes the layers that stock's 2D class would, and adapters in any layout."""


class FusedMoE3DWithLoRA(PooledMoELayer, stock.FusedMoE3DWithLoRA):
    """Takes the layers that stock's 3D class would, and adapters in any layout."""
