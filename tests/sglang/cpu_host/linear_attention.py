"""Layers with a state, in torch: Qwen3.5's gated delta rule, and Inkling's convolutions."""

import importlib
import sys
from collections import defaultdict
from unittest import mock

import torch
import torch.nn.functional as F

_SEEN = defaultdict(list)  # by layer and request: each step's inputs


def _delta_rule(layer, mixed, a, b):
    """Over a whole sequence."""
    width = layer.conv_weights.shape[1]
    padded = F.pad(mixed.float().T, (width - 1, 0))
    mixed = F.silu(F.conv1d(padded, layer.conv_weights.float()[:, None], groups=len(padded))).T
    q, k, v = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], 1)
    v = v.unflatten(1, (layer.num_v_heads, -1))
    q, k = (
        F.normalize(one.unflatten(1, (layer.num_k_heads, -1)), dim=2, eps=1e-3).repeat_interleave(
            layer.num_v_heads // layer.num_k_heads, 1
        )
        for one in (q, k)
    )
    decays = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    state, outputs = torch.zeros(layer.num_v_heads, k.shape[2], v.shape[2]), []
    for query, key, value, decay, beta in zip(q, k, v, decays, b.float().sigmoid(), strict=True):
        state = state * decay[:, None, None]
        missing = value - (key[..., None] * state).sum(1)
        state = state + key[..., None] * (beta[:, None] * missing)[:, None]
        outputs.append((query[..., None] * state).sum(1) * k.shape[2] ** -0.5)
    return torch.stack(outputs)


def _short_convolution(layer, x):
    padded = F.pad(x.T, (layer.weight.shape[2] - 1, 0))
    return x + F.conv1d(padded, layer.weight, groups=len(padded)).T


def _by_request(rule, layer, batch, *inputs):
    is_decode, outputs = batch.forward_mode.is_decode(), []
    lengths = [1] * len(inputs[0]) if is_decode else list(batch.extend_seq_lens_cpu)
    steps = zip(*(one.split(lengths) for one in inputs), strict=True)
    for index, step in enumerate(steps):
        seen = _SEEN[layer, int(batch.req_pool_indices[index])]
        if not (is_decode or batch.extend_prefix_lens_cpu[index]):
            seen.clear()
        seen.append([one.clone() for one in step])
        whole = rule(layer, *map(torch.cat, zip(*seen, strict=True)))
        outputs.append(whole[-lengths[index] :])
    return torch.cat(outputs).to(inputs[0].dtype)


def _forward(layer, batch, mixed_qkv, a, b):
    return _by_request(_delta_rule, layer, batch, mixed_qkv, a, b)[None]


def install_inkling():
    """With a buffer for o_proj's output, as under --enable-torch-symm-mem."""
    cute = "sglang.kernels.ops.attention.flash_attn.cute.batch_invariance"
    sys.modules[cute] = mock.Mock()  # 0.5 imports it, and with it CUTLASS, for any backend
    from sglang.kernels.ops.moe import inkling_moe
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.models.inkling_common import attn, moe, sconv

    def convolve(layer, x, positions, batch):
        return _by_request(_short_convolution, layer, batch, x)

    def activate(both, weights, dtype=None, use_interleaved=True):
        gate, up = (both[:, ::2], both[:, 1::2]) if use_interleaved else both.chunk(2, 1)
        return F.silu(gate) * up * (1 if weights is None else weights[:, None].to(both.dtype))

    def choose(scores, count):
        values, experts = scores.topk(count)
        return values, experts.int()

    inkling_moe.silu_and_mul = inkling_moe.silu_and_mul_triton = moe.silu_and_mul = activate
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    torch.Tensor.pin_memory = lambda tensor: tensor
    sconv.ShortConvolution.forward, moe.gate_topk, moe._FP32_GEMM_UPCAST = convolve, choose, True
    attn.get_ar_buffer = lambda group, *sizes: torch.empty(sizes[:2], dtype=sizes[2])


def install():
    """Qwen3.5's model file as on a GPU."""
    from sglang.srt import utils
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

    importlib.import_module("sglang.srt.models.qwen3_vl")
    importlib.import_module("sglang.srt.models.qwen2_moe")
    importlib.import_module("sglang.srt.layers.attention.hybrid_linear_attn_backend")
    with mock.patch.object(utils, "is_cpu", lambda: False):
        for name in ("gdn_backend", "kda_backend"):
            importlib.import_module(f"sglang.srt.layers.attention.linear.{name}")
        model = importlib.import_module("sglang.srt.models.qwen3_5")
    model._gdn_decode_fused_proj_conv, model._GDN_FUSED_QKVZBA_RATIOS = False, ()
    norms = importlib.import_module("sglang.kernels.ops.attention.fla.layernorm_gated")
    norms._get_sm_count = lambda device: 1
    RadixLinearAttention.forward = _forward
