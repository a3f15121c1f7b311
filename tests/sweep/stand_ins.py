"""Lets the CPU run a family whose attention exists only as GPU kernels.

A stand-in is not the kernel's maths. It is a fixed function of each token's inputs to that kernel,
and both engines have it. So a wrong layout, or a layer that the model never calls, still shows.
"""

import functools
import pkgutil
from unittest import mock

import torch
from torch.nn import Identity, functional
from vllm import ModelRegistry
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu import model_states
from vllm.v1.worker.cpu.model_states.default import DefaultModelState

from moelora_patches.vllm.cpu import platform
from moelora_patches.vllm.cpu.ops.attention import TorchAttentionBackend
from moelora_patches.vllm.cpu.worker import NoGpuWorker

_WIDTH = 32
_taken = []


@functools.cache
def _matrix(inputs, outputs, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(inputs, outputs, generator=generator) / inputs**0.5


def project(rows, width, seed=0):
    return rows.float() @ _matrix(rows.shape[-1], width, seed)


def take(*tensors):
    """Each has a row for each token. The next `give` depends on all of them."""
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            _taken.append(project(tensor.flatten(1), _WIDTH, len(_taken)).tanh())


def give(width, *tensors):
    take(*tensors)
    total = sum(_taken) / len(_taken) ** 0.5
    _taken.clear()
    return project(total, width)


def _fill(out, *tensors):
    out.copy_(give(out[0].numel(), *tensors).view_as(out))


def norm(rows, *_, **__):
    return functional.rms_norm(rows, rows.shape[-1:])


def nothing(*_, **__):
    pass


def replace(module, stand_ins):
    for path, stand_in in stand_ins.items():
        owner, _, name = path.rpartition(".")
        mock.patch.object(pkgutil.resolve_name(f"vllm.{module}:{owner}"), name, stand_in).start()


def _built_with(path, owner, name, value):
    """The class sees that value in vLLM's config while it is built."""
    kind = pkgutil.resolve_name(f"vllm.{path}")
    host_init = kind.__init__

    def init(*args, **options):
        config = get_current_vllm_config()
        with mock.patch.object(getattr(config, owner) if owner else config, name, value):
            host_init(*args, **options)

    kind.__init__ = init


def _allow_float32(path):
    _built_with(path, "model_config", "dtype", torch.bfloat16)


class _NoBackend(TorchAttentionBackend):
    is_mla = supports_sink = staticmethod(lambda: True)

    @staticmethod
    def get_impl_cls():
        fields = dict.fromkeys(["q_pad_num_heads", "uses_amx_bmm", "use_shardq"])
        fields |= {"supports_quant_query_input": False, "supports_dense_mha_prefill": False}
        return lambda *_, **__: mock.Mock(dcp_world_size=1, **fields)


def _without_backend(host_init):
    return lambda *args, **options: host_init(*args, **options | {"attn_backend": _NoBackend})


def _latent_attention(layer, query, latent, rotary_key, *_, **__):
    expanded = functional.linear(latent, layer.kv_b_proj.weight)
    return give(layer.num_heads * layer.v_head_dim, query, expanded, rotary_key)


def _choose_experts(weights, ids, _, logits, *__, **___):
    chosen = logits.sigmoid().topk(ids.shape[1])
    return weights.copy_(chosen.values), ids.copy_(chosen.indices)


def without_attention():
    platform._refuse_what_needs_a_gpu = nothing
    NoGpuWorker.get_kv_cache_layer_configs = lambda _: {}
    NoGpuWorker.get_supported_kv_cache_layouts = lambda _: ["LBHNC"]
    model_states.resolve_model_state_cls = lambda *_: DefaultModelState
    DefaultModelState.prepare_attn = nothing
    for kind in (Attention, MLAAttention):
        kind.__init__ = _without_backend(kind.__init__)
    Attention.forward = lambda one, *qkv, **_: give(one.num_heads * one.head_size_v, *qkv[:3])
    MLAAttention.forward = _latent_attention
    replace(
        "model_executor.layers.fused_moe.router.fused_topk_bias_router",
        {"vllm_topk_softplus_sqrt": _choose_experts},
    )


def _unquantised(rows, *_, **__):
    return rows, rows.new_ones(len(rows), 1)


def _index(_, hidden, query, key, weights, gate_score=None, **__):
    take(query, key, 40 * weights, gate_score)  # vLLM has scaled the weights down


def _first_streams(x, *_, **__):
    return x[:, None], 1, 1, norm(x)


def _add_to_streams(x, residual, *_, **__):
    return residual + x[:, None]


def _next_streams(x, residual, *_, **__):
    residual = _add_to_streams(x, residual)
    return residual, 1, 1, norm(residual.mean(1))


def deepseek_v32():
    # On other platforms than CUDA, vLLM would take another class.
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        path = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
        ModelRegistry.register_model(name, path)

    def prepare_keys(positions, query, *others, **_):
        take(others[2], others[5], others[7])
        return norm(query)

    def prepare_query(positions, rotary, _, index_query, __, absorbed, ___, weights, *a, **k):
        take(rotary, index_query, absorbed, weights)
        return None, None, None

    replace(
        "models.deepseek_v32.attention",
        {
            "fused_norm_rope": prepare_keys,
            "fused_q": prepare_query,
            "DeepseekV32Attention._sparse_indexer_and_attn": lambda *args: _fill(args[-2]),
        },
    )


def deepseek_v4():
    def attend(_, hidden, query, scale, weights, q, kv, positions, out):
        _fill(out, query, weights, q, kv)

    def grouped_input(_, rows, *__, n_groups, **___):
        return rows.reshape(len(rows), n_groups, -1)

    def grouped_forward(layer, *args, **options):
        rows = grouped_input(layer, *args, **options)
        return torch.einsum("tgi,goi->tgo", rows, layer.weight.unflatten(0, (rows.shape[1], -1)))

    replace(
        "models.deepseek_v4.attention",
        {
            "execute_in_parallel": lambda f, rest, *_, **__: (f(), [g and g() for g in rest]),
            "maybe_execute_in_parallel": lambda first, second, *_: (first(), second()),
            "fused_q_kv_rmsnorm": lambda query, key, *_: (norm(query), norm(key)),
            "fused_indexer_q_rope_quant": lambda _, query, __, weights, *a, **k: (query, weights),
            "DeepseekCompressor.forward": lambda _, scores, *__: take(scores),
            "DeepseekV4Attention._fused_qnorm_rope_kv_insert": lambda _, query, *__: query,
            "DeepseekV4Attention._sparse_indexer_and_attn": attend,
            "DeepseekV4GroupedWoA.grouped_input": grouped_input,
            "DeepseekV4GroupedWoA.grouped_forward": grouped_forward,
        },
    )
    replace(
        "models.deepseek_v4.compressor",
        {"DeepseekV4CompressorKVScoreLinear.forward": lambda layer, x: x @ layer.weight.T},
    )
    replace(
        "models.deepseek_v4.nvidia.flashmla",
        {"compute_fp8_einsum_recipe": lambda *_, **__: (None, False)},
    )
    replace(
        "models.deepseek_v4.nvidia.model",
        {
            "mhc_pre_broadcast_tilelang": _first_streams,
            "mhc_fused_post_pre_tilelang_reuse_residual": _next_streams,
            "mhc_post_tilelang": _add_to_streams,
            "hc_head_fused_kernel_tilelang": lambda streams, *_: streams.mean(1),
        },
    )


def glm5_next():
    def recur(_, qkv_proj_states, g1, beta, core_attn_out, g2):
        _fill(core_attn_out[0], qkv_proj_states, g1[0], beta[0], g2)

    replace(
        "models.glm5next.common.attention",
        {
            "fwht128_quant_fp8": _unquantised,
            "SparseAttnIndexerKpool.forward": _index,
            "F": mock.Mock(linear=lambda rows, weight: rows @ weight.float().T),
        },
    )
    replace("models.glm5next.common.kda", {"Glm5NextLinearAttention._forward": recur})
    replace(
        "models.glm5next.common.model",
        {
            "Glm5NextDecoderLayer.hc_pre": lambda _, x, *a, **k: (1, 1, norm(x.mean(1))),
            "Glm5NextDecoderLayer.hc_post": staticmethod(_add_to_streams),
            "Glm5NextDecoderLayer.hc_fused_post_pre": staticmethod(_next_streams),
        },
    )


def hy_v4():
    replace(
        "models.hy_v4.nvidia.attention",
        {
            "per_token_group_quant_fp8": _unquantised,
            "fused_sigmoid_gate_mul": lambda rows, gate: (rows * gate.sigmoid(), None),
            "SparseAttnIndexer.forward": _index,
        },
    )
    replace("models.hy_v4.nvidia.hc", {"IHCBoundary.supported": staticmethod(nothing)})


def inkling():
    _allow_float32("models.inkling.nvidia.sconv_swa_attn:InklingConvState")
    towers = dict.fromkeys(["InklingVisionModel", "InklingAudioModel"], Identity)
    mock.patch.multiple("transformers.models.inkling.modeling_inkling", **towers).start()
    # vLLM builds the second only with LoRA on, and both engines need the same layers.
    layers = pkgutil.resolve_name("vllm.models.inkling.nvidia.moe")
    layers.InklingSinkExperts = layers.InklingSinkExpertsLinear
    replace("models.inkling.nvidia.model", {"embed_rmsnorm": lambda ids, table, *_: table[ids]})


def inkling2():
    def attend(_, positions, q, r, gate, sinks, k, v, k_taps, v_taps, tau, out, *__):
        _fill(out, q, r, gate, sinks, k, v, k_taps, v_taps)

    def add_earlier(stack, last, addend, query, weights, *_):
        return [norm(stack.sum(0) + last + (0 if addend is None else addend))] * len(weights)

    def linear(rows, weight, out=None):
        return rows @ weight.T

    _allow_float32("models.inkling.nvidia.sconv_swa_attn:InklingConvState")
    replace(
        "models.inkling2.nvidia.attention",
        {"linear": linear, "use_qkv_bmm": nothing, "Inkling2Attention._attention": attend},
    )
    replace(
        "models.inkling2.nvidia.model",
        {
            "rms_norm": norm,
            "attn_res": add_earlier,
            "Inkling2RMSNorm._load": staticmethod(nothing),
            "Inkling2LogitsProcessor": LogitsProcessor,
        },
    )
    replace(
        "models.inkling2.nvidia.moe",
        {
            "Inkling2Experts.process_weights_after_loading": nothing,
            "Inkling2MoE.forward": lambda _, rows, *a, **k: give(rows.shape[1], rows),
        },
    )


def deepseek_v41():
    deepseek_v4()
    replace(
        "models.deepseek_v41.nvidia.flashmla",
        {"compute_fp8_einsum_recipe": lambda *_, **__: (None, False)},
    )


def _as_on_hopper(module):
    hopper = mock.Mock(wraps=current_platform, get_device_capability=lambda: DeviceCapability(9, 0))
    replace(module, {"current_platform": hopper})


def step5():
    def part_sizes(layer):
        names = ("index_q", "index_k", "index_z", "gate")
        return [*layer.output_sizes, *(getattr(layer, f"local_{one}_size") for one in names)]

    _as_on_hopper("models.step5.nvidia.model")
    replace("models.step5.nvidia.model", {"Step5SparseAttention": nothing})
    fused = pkgutil.resolve_name("vllm.models.step5.nvidia.model:Step5FusedQKVIndexerLinear")
    fused.part_sizes = property(part_sizes)


def minicpm():
    def experts(rows, first, last, weights, ids):
        gate, up = torch.einsum("th,tkih->tki", rows, first[ids]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", functional.silu(gate) * up, last[ids], weights)

    replace("model_executor.models.minicpm", {"fused_experts": experts})


def without_processor():
    replace(
        "model_executor.models.transformers.multimodal",
        {"MultiModalProcessingInfo.get_supported_mm_limits": lambda _: {"image": None}},
    )


def qwen3_omni():
    # vLLM cannot build this tower under --language-model-only.
    replace(
        "model_executor.models.qwen3_omni_moe_thinker",
        {"Qwen3OmniMoeAudioEncoder": Identity},
    )


def qwen4():
    attention = "models.qwen4_exp.nvidia.model:Qwen4ExpQSAAttention"
    _allow_float32(attention)
    # Without LoRA, vLLM would fuse two layers, and both engines need the same ones.
    _built_with(attention, "", "lora_config", True)
    model = pkgutil.resolve_name("vllm.models.qwen4_exp.nvidia.model")
    kind = model.HyperConnectionConfig
    model.HyperConnectionConfig = lambda **fields: kind(**fields | {"params_dtype": torch.float32})


def hy_v4_flash():
    hy_v4()
    replace("models.hy_v4_flash.nvidia.model", {"validate_platform": nothing})
    MLAAttention.process_weights_after_loading = nothing  # a reload would miss what it derives
    _as_on_hopper("models.hy_v4_flash.nvidia.attention")


def alice_ai():
    def add_earlier(prefix, blocks, num_blocks, **_):
        return prefix + blocks[:, :num_blocks].sum(1)

    replace("model_executor.models.alice_ai", {"attn_res": add_earlier})


def muse_spark():
    replace(
        "models.muse_spark.nvidia.muse_moe_runner",
        {
            "MuseSparkUnquantizedFusedMoE.process_weights_after_loading": nothing,
            "MuseMoERunner.forward": lambda _, hidden_states, **__: hidden_states,
        },
    )
