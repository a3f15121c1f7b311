"""vLLM's Humming experts: 4-bit weights with 16-bit activations.

The indexed GEMM gathers rows itself, in tiles of at most 96. Once an expert has more, the grouped
GEMM, with taller tiles on the same weights, takes 12 to 22% less time on an H100.
"""

import functools
import json
from typing import Any

import torch

from moelora_kernels.moe.layer import WeightKind
from moelora_kernels.moe.paths import GroupedPass, StagedPass
from moelora_patches.vllm.layers.backends.interface import DrivenBackend

_GROUPED_ABOVE = 96  # rows for each expert
_GROUPED_FROM_WIDTH = 512  # narrower experts gain less than the copy of their inputs costs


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


@functools.cache
def _grouped_configs(layer_config: Any, compute_config: str) -> dict[str, str]:
    """Humming compiles a kernel for each range of rows, so those that never run are left out."""
    from vllm.utils.humming import GemmType, get_heuristics_config

    options, kind = json.loads(compute_config), GemmType.GROUPED_CONTIGUOUS
    options["gemm_type"] = kind.value
    ranges = get_heuristics_config(layer_config, **options)
    first, *later = (one for one in ranges if one[1] > _GROUPED_ABOVE * layer_config.num_experts)
    used = [(0, *first[1:]), *later]  # its launcher needs the ranges to start at 0
    return {"compute_config": json.dumps(options), "tuning_config": json.dumps(used)}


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

    def groups_rows(self, experts: Any, call: dict[str, Any]) -> bool:
        rows = experts.estimate_local_valid_shape_m(call["topk_ids"])
        is_wide = experts._intermediate_dim >= _GROUPED_FROM_WIDTH
        return is_wide and rows > _GROUPED_ABOVE * experts.num_experts

    def run(self, experts: Any, stages: StagedPass, call: dict[str, Any]) -> None:
        ids = call["topk_ids"]
        spaces = call["workspace13"], call["workspace2"]
        buffers = experts.prepare_buffers(*spaces, *ids.shape, call["activation"])
        gate_up, rows = buffers["gate_up_output"], buffers["down_output"]
        hidden = buffers["quanted_down_input"]
        if isinstance(stages, GroupedPass):
            # `rows` and `gate_up` share a workspace, so the smaller gets memory of its own.
            if gate_up.numel() < rows.numel():
                inputs, gate_up = rows, torch.empty_like(gate_up)
            else:
                inputs = torch.empty_like(rows)
            layout = {
                "expert_layout": stages.gather(inputs),
                "valid_shape_m": experts.estimate_local_valid_shape_m(ids),
            }
            first, second = (
                layout | _grouped_configs(experts.humming_configs[name], experts.compute_config_str)
                for name in ("w13", "w2")
            )
        else:
            inputs = stages.x
            first, second, _ = experts.prepare_humming_moe_kwargs(
                ids, call["expert_map"], call["expert_tokens_meta"]
            )
        experts.humming_forward("w13", inputs, call["w1"], None, gate_up, **first)
        stages.activate(gate_up, hidden)
        experts.humming_forward("w2", hidden, call["w2"], None, rows, **second)
        stages.total(rows, call["output"])
