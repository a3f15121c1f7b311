"""Qwen3-MoE with other activations, whose base experts run on SGLang's own Triton runner."""

import json
import os

import torch


def align(experts, block, count, return_inactive_prefix_count=False):
    """Each expert's pairs in whole blocks, padded with the number of pairs."""
    pairs, owners, experts = [], [], experts.flatten()
    for expert in experts.unique().tolist():
        own = (experts == expert).nonzero().flatten().tolist()
        pairs += own + [len(experts)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    return [torch.tensor(one, dtype=torch.int32) for one in (pairs, owners, [len(pairs)])]


def install_runner():
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config

    fused_moe.moe_align_block_size = align
    fused_moe_triton_config.get_moe_configs = lambda *_, **__: None


def install():
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    host_init, by_layer = Qwen3MoeForCausalLM.__init__, json.loads(os.environ["TEST_ACTIVATIONS"])

    def init(model, *arguments, **options):
        host_init(model, *arguments, **options)
        for layer, changes in zip(model.model.layers, by_layer, strict=True):
            vars(layer.mlp.experts.moe_runner_config).update(changes)

    def base_experts(layer, x, choice, config):
        return fused_moe.fused_experts_impl(
            *(x, layer.w13_weight, layer.w2_weight, choice.topk_weights, choice.topk_ids),
            activation=config.activation,
            gemm1_alpha=config.gemm1_alpha,
            gemm1_limit=config.gemm1_clamp_limit,
            swiglu_limit=config.swiglu_limit,
            filter_expert=True,  # as under expert parallelism, where the clamp is in Triton
        )

    Qwen3MoeForCausalLM.__init__, fused_moe_native.moe_forward_native = init, base_experts
    install_runner()
    fused_moe._is_hip = True  # the clamp refuses a CPU, and this branch sums in torch
