"""vLLM's experts on the `triton_kernels` package: GPT-OSS in MXFP4."""

from dataclasses import replace
from typing import Any

import torch

from moelora_kernels.moe.layer import WeightKind
from moelora_kernels.moe.paths import StagedPass
from moelora_patches.vllm.layers.backends.interface import DrivenBackend


class TritonKernels(DrivenBackend):
    name = "triton_kernels"

    def obstacle(self, config: Any) -> str | None:
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as host

        if host.triton_kernels_version != "3.5.1":
            return "only vLLM's own copy of it has been tested"
        return None if config.moe_backend == "triton" else "--moe-backend triton was not given"

    def weight_kind(self, experts: Any) -> WeightKind | None:
        return "packed" if experts.quant_config.use_mxfp4_w4a16 else None

    def padded_sizes(
        self, experts: Any, gate_up: torch.Tensor, down: torch.Tensor, is_gated: bool
    ) -> tuple[int, int]:
        return experts.moe_config.hidden_dim, experts.moe_config.intermediate_size_per_partition

    def run(self, experts: Any, stages: StagedPass, call: dict[str, Any]) -> None:
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as host

        routing, shape, config = stages.routing, stages.layer.shape, experts.quant_config
        tiles, by_pair, to_pairs = host.make_routing_data(
            routing.experts, routing.weights, shape.experts
        )
        # With one choice for each row, a GEMM writes its rows in the order of the pairs, unsummed.
        tiles.n_expts_act = 1
        by_token = replace(by_pair, src_indx=by_pair.src_indx // shape.top_k)
        gate_up = host.matmul_ogs(
            stages.x, call["w1"], config.w1_bias, tiles, by_token, to_pairs, config.w1_precision
        )
        hidden = gate_up.new_empty((routing.pairs, shape.width))
        stages.activate(gate_up, hidden)
        rows = host.matmul_ogs(
            hidden, call["w2"], config.w2_bias, tiles, by_pair, to_pairs, config.w2_precision
        )
        stages.total(rows, call["output"])
