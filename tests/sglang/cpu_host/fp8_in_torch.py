"""SGLang's FP8 layers keep their weights as on a GPU, and multiply by the dequantised ones."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _exact(weights, scales, dtype):
    scales = scales.view(-1, 1, 1) if scales.ndim == 1 else scales
    for axis in (-2, -1):
        scales = scales.repeat_interleave(weights.shape[axis] // scales.shape[axis], axis)
    return (weights.float() * scales).to(dtype)


def install(base_experts):
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization import fp8

    def linear(method, layer, x, bias=None):
        return F.linear(x, _exact(layer.weight, layer.weight_scale_inv, x.dtype), bias)

    def experts(method, layer, dispatch_output):
        x, held = dispatch_output.hidden_states, method.get_triton_quant_info(layer)
        exact = SimpleNamespace(
            w13_weight=_exact(held.w13_weight, held.w13_scale, x.dtype),
            w2_weight=_exact(held.w2_weight, held.w2_scale, x.dtype),
        )
        out = base_experts(exact, x, dispatch_output.topk_output, layer.moe_runner_config)
        return StandardCombineInput(hidden_states=out)

    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = linear, experts
    fp8.scaled_fp8_quant = lambda x, scale: ((x.float() / scale).to(torch.float8_e4m3fn), scale)
    for method in (fp8.Fp8LinearMethod, fp8.Fp8MoEMethod):  # it would pack them for Intel's kernels
        method.process_weights_after_loading_block_quant = lambda *_: None
