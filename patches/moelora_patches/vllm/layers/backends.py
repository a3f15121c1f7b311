"""The experts backends that moelora serves, and how each holds its weights."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import TritonExperts
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    marlin_moe_intermediate_size,
)

from moelora_kernels.moe.layer import BaseWeights, Fp8Scales, WeightKind
from moelora_patches.patching import HostMethod
from moelora_patches.vllm.versions.release import since

# Exactly these: a subclass may run its stages in another order, or on other rows.
SERVED: tuple[type, ...] = (TritonExperts,)
if since("0.24"):
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonWNA16Experts

    SERVED += (TritonWNA16Experts, MarlinExperts)


def is_marlin(experts: Any) -> bool:
    return since("0.24") and type(experts) is MarlinExperts


def decorate_prefers_trtllm(host_prefers: HostMethod) -> HostMethod:
    """On Blackwell the host takes those experts for LoRA even under --moe-backend triton."""
    return lambda moe_config: moe_config.moe_backend != "triton" and host_prefers(moe_config)


def weight_kind(experts: Any) -> WeightKind | None:
    """For a served backend. None if moelora does not serve its number formats."""
    config = experts.quant_config
    if type(experts) is not TritonExperts:
        return "packed" if config.quant_dtype is None else None
    if config.quant_dtype == torch.float8_e4m3fn:
        return "fp8_block" if config.block_shape else "fp8"
    return "plain" if config.quant_dtype is None and config.w1_scale is None else None


def padded_sizes(
    experts: Any, gate_up: torch.Tensor, down: torch.Tensor, is_gated: bool
) -> tuple[int, int]:
    """The hidden size and the width that the GEMMs run at.

    Some weights are padded after loading, which the layer's config does not record.
    """
    if is_marlin(experts):
        return experts.moe_config.hidden_dim, marlin_moe_intermediate_size(gate_up, down)
    return down.shape[1], gate_up.shape[1] // (2 if is_gated else 1)


def readable_weights(experts: Any, gate_up: torch.Tensor, down: torch.Tensor) -> BaseWeights:
    """Views for the fused path, of any but "packed" weights."""
    scales = None
    if experts.w1_scale is not None:
        both = experts.w1_scale, experts.w2_scale
        if block := experts.block_shape:
            scales = Fp8Scales(*both, block=(block[0], block[1]))
        else:
            scales = Fp8Scales(both[0].view(len(down), -1, 1), both[1].view(len(down), -1, 1))
    return BaseWeights(gate_up, down, experts.w1_bias, experts.w2_bias, scales)
