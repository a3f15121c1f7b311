"""vLLM's Triton experts. The fused path can read their weights, unless they are integers."""

from typing import Any

import torch

from moelora_kernels.moe.layer import BaseWeights, Fp8Scales, WeightKind
from moelora_patches.vllm.layers.backends.interface import ExpertsBackend


class Triton(ExpertsBackend):
    def weight_kind(self, experts: Any) -> WeightKind | None:
        config = experts.quant_config
        if config.quant_dtype == torch.float8_e4m3fn:
            return "fp8_block" if config.block_shape else "fp8"
        if config.quant_dtype == torch.int8:  # with fixed scales, the host has no place for LoRA
            return "packed" if config.per_act_token_quant and config.a1_scale is None else None
        return "plain" if config.quant_dtype is None and config.w1_scale is None else None


class TritonPacked(ExpertsBackend):
    """INT4 and INT8 weights with 16-bit activations."""

    stages = ("apply",)  # it inherits the other two from the plain class

    def weight_kind(self, experts: Any) -> WeightKind | None:
        return "packed" if experts.quant_config.quant_dtype is None else None


def readable_weights(experts: Any, gate_up: torch.Tensor, down: torch.Tensor) -> BaseWeights:
    """Views for the fused path, of any but "packed" weights."""
    scales = None
    if experts.w1_scale is not None:
        scales = Fp8Scales.of(experts.w1_scale, experts.w2_scale, experts.block_shape, len(down))
    return BaseWeights(gate_up, down, experts.w1_bias, experts.w2_bias, scales)
