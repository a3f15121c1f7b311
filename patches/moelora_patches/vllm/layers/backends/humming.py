"""vLLM's indexed Humming experts: 4-bit weights with 16-bit activations."""

import functools
from typing import Any

import torch

from moelora_kernels.moe.layer import WeightKind
from moelora_kernels.moe.paths import StagedPass
from moelora_patches.vllm.layers.backends.interface import DrivenBackend


@functools.cache
def _build_error() -> str | None:
    """Humming compiles at first use, by when the weights would be in its layout."""
    try:
        from vllm.utils.humming import process_input

        rows = torch.zeros((1, 128), dtype=torch.float16, device="cuda")
        process_input(rows, activation_type="unary", activation_impl="a")
    except Exception as error:
        return f"it cannot compile here ({str(error)[:200]!r})"
    return None


class Humming(DrivenBackend):
    name = "Humming"

    def obstacle(self, config: Any) -> str | None:
        from vllm import envs
        from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as host

        if envs.VLLM_HUMMING_INPUT_QUANT_CONFIG or host._is_humming_quant_method():
            return "it may rotate or quantise the activations"
        if config.activation.value == "swiglustep":
            return "it ignores the limit of swiglustep"
        return _build_error()

    def weight_kind(self, experts: Any) -> WeightKind | None:
        config = experts.quant_config
        rotates = max(config.w1_hadamard_block_size, config.w2_hadamard_block_size) > 1
        rounds = any(one.a_dtype.num_bits < 16 for one in experts.humming_configs.values())
        return None if rotates or rounds else "packed"

    def padded_sizes(
        self, experts: Any, gate_up: torch.Tensor, down: torch.Tensor, is_gated: bool
    ) -> tuple[int, int]:
        return experts._hidden_dim, experts._intermediate_dim

    def is_mxfp4(self, experts: Any) -> bool:
        config = experts.humming_configs["w2"]
        return (str(config.b_dtype), config.weight_scale_group_size) == ("float4e2m1", 32)

    def run(self, experts: Any, stages: StagedPass, call: dict[str, Any]) -> None:
        ids = call["topk_ids"]
        spaces = call["workspace13"], call["workspace2"]
        buffers = experts.prepare_buffers(*spaces, *ids.shape, call["activation"])
        gate_up, rows = buffers["gate_up_output"], buffers["down_output"]
        hidden = buffers["quanted_down_input"]
        first, second, _ = experts.prepare_humming_moe_kwargs(
            ids, call["expert_map"], call["expert_tokens_meta"]
        )
        experts.humming_forward("w13", stages.x, call["w1"], None, gate_up, **first)
        stages.activate(gate_up, hidden)
        experts.humming_forward("w2", hidden, call["w2"], None, rows, **second)
        stages.total(rows, call["output"])
