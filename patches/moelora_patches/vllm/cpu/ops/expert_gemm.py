"""The grouped GEMM of vLLM's `TritonExperts`, in plain torch."""

from typing import Any

import torch
from torch import Tensor


def expert_gemm(
    inputs: Tensor,
    weights: Tensor,
    out: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    router_weights: Tensor | None,
    sorted_pairs: Tensor | None,
    block_experts: Tensor,
    padded_total: Tensor,
    apply_router_weights: bool,
    pairs_per_input: int,
    config: dict[str, Any],
    *,
    B_bias: Tensor | None = None,
    **kernel_options: Any,
) -> None:
    """Takes the arguments of `invoke_fused_moe_triton_kernel`, for unquantised weights."""
    if input_scale is not None or weight_scale is not None:
        raise NotImplementedError("MOELORA_CPU=1 cannot run quantised experts: use a GPU.")
    rows = out.view(-1, out.shape[-1])
    if sorted_pairs is None:
        pairs, experts = torch.arange(len(rows)), block_experts
    else:
        pairs = sorted_pairs[: int(padded_total)].long()
        experts = block_experts[torch.arange(len(pairs)) // config["BLOCK_SIZE_M"]]
        is_real = pairs < len(rows)
        pairs, experts = pairs[is_real], experts[is_real]
    for expert in experts.unique().tolist():
        own = pairs[experts == expert]
        if expert < 0:
            rows[own] = 0
            continue
        # Most CPUs have no fast 16-bit GEMM, and the kernel accumulates in float32 too.
        result = inputs[own // pairs_per_input].float() @ weights[expert].float().T
        if B_bias is not None:
            result += B_bias[expert]
        if apply_router_weights and router_weights is not None:
            result *= router_weights.flatten()[own, None]
        rows[own] = result.to(rows.dtype)
