"""Our fused-MoE LoRA layers. They own no weights: the manager binds them to the pool.

vLLM tells its MoE wrappers apart by class name, so these keep the stock names.
"""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.lora import layers as stock

from moelora_kernels.moe.layer import BaseWeights, LayerShape
from moelora_patches.vllm.layers.backends.interface import DrivenBackend
from moelora_patches.vllm.layers.backends.triton import readable_weights
from moelora_patches.vllm.layers.dispatch import DispatchedSlots, GatheredSlots
from moelora_patches.vllm.layers.stages import ExpertContext
from moelora_patches.vllm.layers.support import (
    check_experts,
    check_supported,
    describe_activation,
    served_backend,
    weight_kind,
)
from moelora_patches.vllm.versions import lora_parts, moe_parts
from moelora_plugin import settings
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.config.fields import MERGE
from moelora_plugin.adapters.shards.expert_shard import ExpertShard

_MXFP4_BLOCK = 32
_NO_SLOT_WEIGHTS = "moelora's pool holds expert adapters. Load them through the LoRA manager."


def has_cuda_graphs() -> bool:
    return get_current_vllm_config().compilation_config.cudagraph_mode != CUDAGraphMode.NONE


class PooledMoELayer(stock.FusedMoEWithLoRA):
    def __init__(self, base_layer: Any) -> None:
        check_supported(base_layer)
        super().__init__(base_layer)
        # Again, since older hosts have only now chosen the backend.
        check_experts(self._host_experts, moe_parts.routed(base_layer).apply_router_weight_on_input)

    @property
    def _host_experts(self) -> Any:
        return moe_parts.kernel(self.base_layer).fused_experts

    @property
    def gathers_tokens(self) -> bool:
        return self.base_layer.moe_config.moe_parallel_config.dp_size > 1

    def _ep_check(self) -> None:
        """Shards follow the expert map, in any placement. `check_supported` has seen the rest."""

    def create_lora_weights(
        self, max_loras: int, lora_config: Any, model_config: Any = None
    ) -> None:
        routed, config = moe_parts.routed(self.base_layer), self.base_layer.moe_config
        host_experts, experts = self._host_experts, len(routed.w2_weight)
        options = moe_parts.activation_settings(host_experts)
        activation = describe_activation(routed.activation, options)
        backend = served_backend(type(host_experts))
        hidden, width = backend.padded_sizes(
            host_experts, routed.w13_weight, routed.w2_weight, activation.gated
        )
        weights = weight_kind(host_experts)
        self.shape = LayerShape(
            experts,
            config.experts_per_token,
            hidden,
            width,
            routed.w2_weight.dtype if weights == "plain" else config.in_dtype,
            activation,
            routed.apply_router_weight_on_input,
            weights,
            settings.has_int8_experts(),
            unweighted_rows=isinstance(backend, DrivenBackend),
        )
        unpadded_hidden, stride = moe_parts.unpadded_sizes(config)
        self.geometry = ExpertGeometry(
            getattr(config, "num_logical_experts", config.num_experts),
            unpadded_hidden,
            stride * self.tp_size,
            activation,
            family=getattr(model_config, "model_type", ""),
        )
        if self.geometry.family == "gpt_oss" and backend.is_mxfp4(host_experts):
            # Its loader gives each rank whole blocks, and the last rank what is left.
            stride = -(-stride // _MXFP4_BLOCK) * _MXFP4_BLOCK
        places = range(experts) if routed.expert_map is None else routed.expert_map.tolist()
        self.shard = ExpertShard(
            experts,
            hidden,
            width,
            activation.gated,
            local_expert={expert: local for expert, local in enumerate(places) if local >= 0},
            columns=slice(self.tp_rank * stride, (self.tp_rank + 1) * stride),
            is_int8=self.shape.int8_factors,
        )

    @property
    def base_weights(self) -> BaseWeights | None:
        if self.shape.weights == "packed":
            return None
        routed = moe_parts.routed(self.base_layer)
        return readable_weights(self._host_experts, routed.w13_weight, routed.w2_weight)

    def dora_fault(self) -> str | None:
        """Why these experts cannot take DoRA, with the remedy."""
        if (base := self.base_weights) is None:
            return f"It needs the lengths of rows that this quantisation hides. {MERGE}"
        if base.gate_up_bias is not None or base.down_bias is not None:
            return f"moelora has none for experts with biases. {MERGE}"
        if self.gathers_tokens or lora_parts.is_batch_invariant():
            return f"moelora has none under data parallelism or batch invariance. {MERGE}"
        if self.shape.int8_factors:
            return f"Start the engine without {settings.EXPERT_BITS}."
        if not settings.serves_expert_dora(default=not has_cuda_graphs()):
            return f"Set {settings.EXPERT_DORA}=1, which under CUDA graphs slows every adapter."
        return None

    def sum_over_width(self, partial: torch.Tensor) -> torch.Tensor:
        return tensor_model_parallel_all_reduce(partial) if self.tp_size > 1 else partial

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper

    def bind(self, context: ExpertContext) -> None:
        self._host_experts._lora_context = context
        if not self.gathers_tokens:
            return
        dispatcher = moe_parts.kernel(self.base_layer).prepare_finalize
        if hasattr(dispatcher, "set_lora_context"):
            context.gathered = GatheredSlots(context.token_slots)
            dispatcher.set_lora_context(context.gathered)
        else:
            context.gathered = DispatchedSlots(context.token_slots, context.layer.slots)

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)

    def reset_lora(self, index: int) -> None:
        raise NotImplementedError(_NO_SLOT_WEIGHTS)


class FusedMoEWithLoRA(PooledMoELayer):
    """Takes the layers that stock's 2D class would, and adapters in any layout."""


class FusedMoE3DWithLoRA(PooledMoELayer, stock.FusedMoE3DWithLoRA):
    """Takes the layers that stock's 3D class would, and adapters in any layout."""
