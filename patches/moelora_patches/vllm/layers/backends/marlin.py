"""vLLM's Marlin experts: packed weights with 16-bit activations."""

from typing import Any

import torch

from moelora_kernels.moe.layer import WeightKind
from moelora_patches.vllm.layers.backends.interface import ExpertsBackend


class Marlin(ExpertsBackend):
    def weight_kind(self, experts: Any) -> WeightKind | None:
        return "packed" if experts.quant_config.quant_dtype is None else None

    def fault(self, experts: Any, weight_on_input: bool) -> tuple[str, str] | None:
        # The rounding is in its activation stage, which ours replaces.
        if getattr(experts, "emulate_mxfp8_activations", False):
            return "experts that round their activations to MXFP8", "Serve without expert LoRA"
        if weight_on_input:
            return (
                "MarlinExperts with the router weight on the input, where vLLM applies it twice",
                "Serve an unquantised or FP8 model with --moe-backend triton",
            )
        return super().fault(experts, weight_on_input)

    def padded_sizes(
        self, experts: Any, gate_up: torch.Tensor, down: torch.Tensor, is_gated: bool
    ) -> tuple[int, int]:
        from vllm.model_executor.layers.quantization.utils.marlin_utils import (
            marlin_moe_intermediate_size,
        )

        return experts.moe_config.hidden_dim, marlin_moe_intermediate_size(gate_up, down)
