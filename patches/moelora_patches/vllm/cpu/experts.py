"""Sends the MoE layer down its path for NVIDIA GPUs. vLLM chooses only for its own platforms."""

from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    TritonExperts,
    unquantized_fused_moe_method,
)
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.platforms import current_platform

from moelora_patches.vllm.versions import features

_TRITON = unquantized.UnquantizedMoeBackend.TRITON


def choose_triton() -> None:
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    if features.LIMITS_UNGATED_EXPERTS_TO_GPUS:
        as_on_a_gpu = mock.patch.object(type(current_platform), "is_xpu", lambda _: True)
        FusedMoEConfig.__post_init__ = as_on_a_gpu(FusedMoEConfig.__post_init__)
    if features.HAS_BACKEND_PRIORITIES:
        unquantized._get_priority_backends = lambda _: [_TRITON]
        return
    unquantized_fused_moe_method.TritonExperts = TritonExperts
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda **_: _TRITON
    method = unquantized_fused_moe_method.UnquantizedFusedMoEMethod
    method.forward_native = method.forward_cuda
    method.process_weights_after_loading = _build_kernel


def _build_kernel(
    method: unquantized_fused_moe_method.UnquantizedFusedMoEMethod, layer: torch.nn.Module
) -> None:
    method._setup_kernel(layer, layer.w13_weight, layer.w2_weight)
