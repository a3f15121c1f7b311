"""A plugin of the tests, under which SGLang's CPU engine computes what its GPU engine does."""

import asyncio
import importlib
import os
import sys

import fusing_glm
import torch
import torch.nn.functional as F


def base_experts(layer, x, choice, config):
    """SGLang's own torch code leaves out the routed scale, and cannot take an expert map."""
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import swiglu_gpt_oss_sigmoid_alpha

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (gate_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        tokens, places = (choice.topk_ids == expert).nonzero().T
        both = F.linear(x[tokens], gate_up)
        if config.gemm1_alpha is None:
            gate, up = both.chunk(2, 1)
            rows = F.linear(F.silu(gate) * up, down).float()
        else:
            limits = config.gemm1_alpha, config.gemm1_clamp_limit
            hidden = swiglu_gpt_oss_sigmoid_alpha(both + layer.w13_weight_bias[expert], *limits)
            rows = F.linear(hidden.to(x.dtype), down) + layer.w2_weight_bias[expert]
        out.index_add_(0, tokens, rows * choice.topk_weights[tokens, places, None])
    return (out * (config.routed_scaling_factor or 1)).to(x.dtype)


def route_in_blocks(logits, bias, block_size, capacity, top_k):
    """Each block keeps the experts that any of its tokens likes best."""
    scores, chosen = logits.float().sigmoid(), []
    for block in (scores + bias).split(block_size):
        allowed = block.amax(0).topk(capacity).indices
        chosen.append(allowed[block[:, allowed].topk(top_k).indices])
    experts = torch.cat(chosen)
    return F.normalize(scores.gather(1, experts), p=1), experts.int()


def over_gloo(host_init):
    def init(group, *arguments, **options):
        host_init(
            group, *arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False}
        )

    return init


def speculate_in_triton():
    """As on an XPU, for which SGLang has Triton forms of its compiled kernels."""
    sys.modules["sgl_kernel.speculative"] = importlib.import_module("sgl_kernel")
    names = "cache_locs", "eagle", "reconstruct_tree", "spec_tree"
    for name in (*(f"speculative.{one}" for one in names), "kvcache.cache_move"):
        module = importlib.import_module(f"sglang.kernels.ops.{name}")
        module._is_cpu, module._is_xpu = False, True
    names = "ngram_worker", "eagle_utils"  # Triton's attention needs the masks that a GPU gets
    for name in (*(f"speculative.{one}" for one in names), "mem_cache.allocation"):
        importlib.import_module(f"sglang.srt.{name}")._is_cpu = False
    torch.cuda.synchronize = lambda: None


def count_requests_late():
    """Widens SGLang's own race: no unload waits for the requests of the adapter "overtaken"."""
    from sglang.srt.lora.lora_registry import LoRARegistry

    host_acquire, host_release, uncounted = LoRARegistry.acquire, LoRARegistry.release, set()

    async def acquire(registry, name):
        found = await host_acquire(registry, name)
        if name == "overtaken":
            await host_release(registry, found)
            uncounted.add(found)
            await asyncio.sleep(1)
        return found

    async def release(registry, found):
        if isinstance(found, list) or found not in uncounted:
            await host_release(registry, found)

    LoRARegistry.acquire, LoRARegistry.release = acquire, release


def install():
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models import llada2

    # It would pad the config's sizes for Intel's kernels.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    # It replaces torch's GPU kernels, and finds no GPU.
    model_runner.ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None
    GroupCoordinator.__init__ = over_gloo(GroupCoordinator.__init__)
    fused_moe_native.moe_forward_native = base_experts
    llada2.block_topk_triton = route_in_blocks
    fusing_glm.install()
    count_requests_late()
    if os.environ.get("TEST_SPECULATES"):
        speculate_in_triton()
