"""SGLang's code for packed weights as on a GPU. Its Triton GEMM is interpreted; Marlin's is torch.

The loaders pad and part the weights as ever, but keep GPTQ's order in place of Marlin's tiles.
"""

import functools
import importlib
import inspect
import os
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton_experts

_FROM_AWQ = [0, 4, 1, 5, 2, 6, 3, 7]
_FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_SHIFTS = torch.arange(0, 32, 4)
_TYPES = SimpleNamespace(uint4="uint4", uint4b8="uint4b8", float4_e2m1f="float4_e2m1f")


def _codes(words, order=slice(None)):
    return (words[..., None] >> _SHIFTS & 15)[..., order].flatten(-2)


def _tiles(words, size_k):
    return words.reshape(*words.shape[:-2], size_k // 16, -1)


def _tiles_from_awq(words, _, size_k, **sizes):
    by_input = _codes(words, _FROM_AWQ).mT.unflatten(-1, (-1, 8))
    return _tiles((by_input << _SHIFTS).sum(-1).int().mT, size_k)


def _weight(call, expert):
    codes = _codes(call.b_q_weight[expert].view(call.size_k // 8, call.size_n).T).T

    def by_input(groups):
        return groups.float().repeat_interleave(call.size_k // len(groups), 0)

    if call.b_q_type == _TYPES.uint4:
        values = codes - by_input(_codes(call.b_zeros_or_none[expert], _FROM_AWQ))
    else:
        values = codes - 8 if call.b_q_type == _TYPES.uint4b8 else _FP4[codes]
    whole = 1 if call.global_scale_or_none is None else call.global_scale_or_none[expert]
    return values * by_input(call.b_scales[expert]) * whole


def _in_torch(host_gemm):
    signature = inspect.signature(host_gemm)

    @functools.wraps(host_gemm)
    def gemm(*arguments, **options):
        call = SimpleNamespace(**signature.bind(*arguments, **options).arguments)
        out, pairs = call.c_or_none, call.size_m * call.top_k
        assert call.a.shape == (call.size_m, call.size_k) and out.shape == (pairs, call.size_n)
        out.fill_(0 if getattr(call, "zero_inactive_output", False) else torch.nan)
        blocks = call.sorted_token_ids.view(-1, call.moe_block_size)
        for expert, block in zip(call.expert_ids.tolist(), blocks, strict=True):
            if expert >= 0:
                own = block[block < pairs].long()
                rows = call.a[own // call.top_k].float() @ _weight(call, expert)
                rows += 0 if call.b_bias_or_none is None else call.b_bias_or_none[expert]
                rows *= call.topk_weights.view(-1, 1)[own] if call.mul_topk_weights else 1
                out[own] = rows.to(out.dtype)
        return out

    return gemm


def _clamped_swiglu(both, alpha, beta, limit, out):
    gate, up = both.float().clamp(max=limit).chunk(2, 1)
    out.copy_(gate * (gate * alpha).sigmoid() * (up.clamp(min=-limit) + beta))


def _round_rows(x, dtype, most):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / most
    return (x / scales if dtype.is_floating_point else (x / scales).round()).to(dtype), scales


def _round_to_fp8(x, scale, **_):
    if scale is None:
        return _round_rows(x, torch.float8_e4m3fn, 448)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _round_groups(x, size, dtype=torch.float8_e4m3fn, most=448):
    values, scales = _round_rows(x.reshape(-1, size), dtype, most)
    return values.view(x.shape), scales.view(len(x), -1)


def _change(module, **names):
    vars(importlib.import_module(f"sglang.{module}")).update(names)


def _call_directly(module, *names):
    """These are ops of torch's that have only a CUDA kernel."""
    own = vars(importlib.import_module(f"sglang.srt.layers.moe.{module}"))
    own.update({name: getattr(own[name], "op_func", inspect.unwrap(own[name])) for name in names})


def _install_marlin():
    from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm

    def same(s, *_, **__):
        return s

    def workspace(device, max_blocks_per_sm=1):
        return torch.zeros(max_blocks_per_sm, dtype=torch.int32)

    sys.modules["sgl_kernel.scalar_type"] = SimpleNamespace(scalar_types=_TYPES)
    gemm, scale = _in_torch(moe_wna16_marlin_gemm), float(os.environ.get("TEST_EXPERTS_SCALE", 1))
    _change("kernels.ops.moe.moe_wna16_marlin", moe_wna16_marlin_gemm=gemm)
    _change("kernels.ops.moe.moe_topk_sum", moe_topk_sum=lambda rows, out: out.copy_(rows.sum(1)))
    _change(
        "kernels.ops.moe.moe_align_single_token",
        moe_align_single_token=lambda ids, block, **_: triton_experts.align(ids, block, 0),
    )
    _change("srt.layers.moe.fused_moe_triton", moe_align_block_size=triton_experts.align)
    _change(
        "srt.layers.moe.fused_moe_triton.fused_marlin_moe",
        moe_wna16_marlin_gemm=gemm,
        silu_and_mul=lambda both, out: out.copy_(F.silu(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]),
        swiglu_oai_split=_clamped_swiglu,
        moe_sum_reduce=lambda rows, out, routed: out.copy_(rows.sum(1) * routed * scale),
    )
    _call_directly("fused_moe_triton.fused_marlin_moe", "fused_marlin_moe")
    loading = {
        "gptq_marlin_repack": lambda b_q_weight, perm, size_k, **_: _tiles(b_q_weight, size_k),
        "gptq_marlin_moe_repack": lambda words, order, size_k, *_: _tiles(words, size_k),
        "awq_marlin_moe_repack": _tiles_from_awq,
        "marlin_make_workspace": workspace,
        "mxfp4_marlin_process_scales": lambda scales, **_: scales.to(torch.float8_e8m0fnu),
        "moe_awq_to_marlin_zero_points": same,
        **{f"marlin_{name}": same for name in ("moe_permute_scales", "permute_scales")},
        "marlin_permute_bias": same,
        "nvfp4_marlin_process_scales": same,
        "nvfp4_marlin_process_global_scale": same,
    }
    for module in (
        *(f"hardware_backend.gpu.quantization.{name}_kernels" for name in ("awq", "gptq")),
        *(f"layers.quantization.marlin_utils{suffix}" for suffix in ("", "_fp4")),
        "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe",
    ):
        _change(f"srt.{module}", **loading)
    supported = {"check_marlin_supported": lambda *_, **__: True}
    supported["verify_marlin_supported"] = supported["check_marlin_supported"]
    _change("srt.layers.quantization.awq.awq", _is_cuda=True, **supported)
    _change("srt.layers.quantization.gptq.gptq", **supported)
    hopper = SimpleNamespace(is_sm90=True, is_sm100=False, is_sm120=False)
    _change("srt.layers.quantization.mxfp4", _is_cpu=False, get_platform=lambda: hopper)
    _change("srt.layers.quantization.mxfp4_marlin_moe", get_platform=lambda: hopper)
    torch.cuda.get_device_capability = lambda *_: (9, 0)


def install(runner):
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_triton

    triton_experts.install_runner()
    names = "inplace_fused_experts", "outplace_fused_experts"
    _call_directly("moe_runner.triton_utils.fused_moe", *names)
    _change("srt.layers.quantization.moe_wna16", get_device_capability=lambda: (9, 0))
    _change(
        "srt.hardware_backend.gpu.quantization.awq_kernels", awq_dequantize=awq_dequantize_triton
    )
    _change(
        "kernels.ops.moe.fused_moe_triton_kernels",
        per_token_quant_int8=lambda x: _round_rows(x, torch.int8, 127),
        scaled_fp8_quant=_round_to_fp8,
        per_token_group_quant_fp8=_round_groups,
        per_token_group_quant_int8=functools.partial(_round_groups, dtype=torch.int8, most=127),
        should_enable_swap_ab=lambda *_: False,
    )
    _change("srt.layers.quantization.fp8", _is_cpu=False)  # or it would refuse to split a block
    if runner == "marlin":
        _install_marlin()
