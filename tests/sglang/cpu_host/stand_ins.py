"""A plugin of the tests, under which SGLang's CPU engine computes what its GPU engine does."""

import asyncio
import importlib
import os
import sys
import time
from unittest import mock

import compiled_decoding
import faulty_layers
import fp8_in_torch
import fusing_glm
import linear_attention
import packed_experts
import recorded_graphs
import sparse_indexer
import torch
import torch.nn.functional as F
import torch_attention
import triton_experts


def _activate(both, config):
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import swiglu_gpt_oss_sigmoid_alpha

    if config.gemm1_alpha is not None:
        return swiglu_gpt_oss_sigmoid_alpha(both, config.gemm1_alpha, config.gemm1_clamp_limit)
    function = {
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "relu2": lambda x: x.relu().square(),
    }[config.activation]
    if not config.is_gated:
        return function(both)
    (gate, up), limit = both.chunk(2, 1), config.swiglu_limit or torch.inf
    return function(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def base_experts(layer, x, choice, config):
    """SGLang's own torch code leaves out the routed scale, and cannot take an expert map."""
    out = torch.zeros_like(x, dtype=torch.float32)
    biases = [getattr(layer, f"{name}_weight_bias", None) for name in ("w13", "w2")]
    for expert in sorted(set(choice.topk_ids.flatten().tolist()) & {*range(len(layer.w2_weight))}):
        gate_up, down = layer.w13_weight[expert], layer.w2_weight[expert]
        tokens, places = (choice.topk_ids == expert).nonzero().T
        first, second = (0 if one is None else one[expert] for one in biases)
        weights = choice.topk_weights[tokens, places, None]
        before, after = (weights, 1) if config.apply_router_weight_on_input else (1, weights)
        hidden = _activate(F.linear(x[tokens], gate_up) * before + first, config)
        rows = (F.linear(hidden.to(x.dtype), down) + second).float()
        out.index_add_(0, tokens, rows * after)
    scale = (config.routed_scaling_factor or 1) * float(os.environ.get("TEST_EXPERTS_SCALE", 1))
    return (out * scale).to(x.dtype)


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


def as_on_an_xpu(host_handle):
    """These refuse a CPU by its name."""

    def handle(arguments):
        host_view = host_handle.__globals__["resolving_view"]

        class View:
            def __getattr__(self, name):
                return "xpu" if name == "device" else getattr(host_view(arguments), name)

        with mock.patch.dict(host_handle.__globals__, resolving_view=lambda _: View()):
            host_handle(arguments)

    return handle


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
    torch.cuda.synchronize, torch.Tensor.record_stream = lambda: None, lambda *_: None
    hooks = importlib.import_module("sglang.srt.arg_groups.speculative_hook")
    for name in ("_handle_dflash", "_handle_dspark"):
        setattr(hooks, name, as_on_an_xpu(getattr(hooks, name)))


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


def expand_cached_tokens():
    """As FlashAttention does with a long prefix, it would call kv_b_proj on cached rows."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as host

    def choose(attention, batch):
        is_cached = any(batch.extend_prefix_lens_cpu or ()) and batch.forward_mode.is_extend()
        usual = host.handle_attention_triton(attention, batch)
        return host.AttnForwardMethod.MHA_CHUNKED_KV if is_cached else usual

    host.AttentionBackendRegistry.register("triton", choose)


def choose_attention_as(name):
    """Triton's kernels, in the method that SGLang chooses for a backend which needs a GPU."""
    from sglang.srt.model_executor.model_runner_components import misc_utils
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry

    from moelora_patches.sglang.layers import latent

    AttentionBackendRegistry.register("triton", AttentionBackendRegistry.get_handler(name))
    latent.attention_backends = misc_utils.attention_backends = lambda: (name, name)


def unpack_slowly():
    """A payload of a few bytes stands for a large one."""
    from sglang.srt.managers.tp_worker import BaseTpWorker

    host_unpack = BaseTpWorker.deserialize_own_rank

    def unpack(worker, payloads):
        time.sleep(5 * (len(payloads[0]) < 8))
        return host_unpack(worker, payloads)

    BaseTpWorker.deserialize_own_rank = unpack


def subclass_experts():
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.models import qwen3_moe

    qwen3_moe.get_moe_impl_class = lambda *_, **__: type("OwnExperts", (FusedMoE,), {})


def install():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.rotary_embedding import get_rope
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models import deepseek_v2, glm4_moe_lite, llada2

    # It would pad the config's sizes for Intel's kernels.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    # It replaces torch's GPU kernels, and finds no GPU.
    model_runner.ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None
    parallel_state.GroupCoordinator.__init__ = over_gloo(parallel_state.GroupCoordinator.__init__)
    parallel_state.is_cuda = lambda: True  # only its refusal of context parallelism asks
    fused_moe_native.moe_forward_native = base_experts
    llada2.block_topk_triton = route_in_blocks
    # With these, they leave the routed scale to the layer, as on CUDA.
    deepseek_v2._is_xpu = glm4_moe_lite._use_aiter = True
    deepseek_v2.get_rope_wrapper = lambda *sizes, device, **named: get_rope(*sizes, **named)
    fp8_in_torch.install(base_experts)
    fusing_glm.install()
    count_requests_late()
    unpack_slowly()
    if os.environ.get("TEST_FAULTY_LAYERS"):
        faulty_layers.install()
    if os.environ.get("TEST_CHANGED_LOADS"):
        faulty_layers.install_changed_loads()
    if os.environ.get("TEST_UNSWEPT"):
        faulty_layers.set_swept(False)
    if os.environ.get("TEST_CHANGED_EXPERTS"):
        faulty_layers.install_changed_experts()
    if os.environ.get("TEST_CHANGED_NORM"):
        faulty_layers.install_changed_norm()
    if os.environ.get("TEST_TORCH_ATTENTION"):
        torch_attention.install()
    if os.environ.get("TEST_LINEAR_ATTENTION"):
        linear_attention.install()
    if os.environ.get("TEST_OWN_EXPERTS"):
        subclass_experts()
    if os.environ.get("TEST_INKLING"):
        linear_attention.install_inkling()
    if os.environ.get("TEST_EXPANDS_CACHE"):
        expand_cached_tokens()
    if os.environ.get("TEST_INDEXER"):
        sparse_indexer.install()
    if name := os.environ.get("TEST_CHOOSES_AS"):
        choose_attention_as(name)
    if os.environ.get("TEST_SPECULATES"):
        speculate_in_triton()
    if os.environ.get("TEST_ACTIVATIONS"):
        triton_experts.install()
    if runner := os.environ.get("TEST_PACKED"):
        packed_experts.install(runner)
    if kind := os.environ.get("TEST_PREFILL_GRAPHS"):
        recorded_graphs.install(is_full=kind == "full")
    if os.environ.get("TEST_COMPILES"):
        compiled_decoding.install()
