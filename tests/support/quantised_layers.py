"""Each weight format of the host's experts: what the host holds, and what that stands for."""

from dataclasses import replace
from functools import partial

import torch
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import (
    TritonExperts,
    TritonWNA16Experts,
)
from vllm.model_executor.layers.quantization.utils import (
    marlin_utils_fp4,
    marlin_utils_fp8,
    marlin_utils_test,
    quant_utils,
)
from vllm.scalar_type import scalar_types

from moelora_patches.vllm.drivers.host_weights import HostWeights, as_fp8, as_mxfp4

GROUP = 64


def _by_expert(base, backend, quantise, make_config):
    """`quantise` takes [outputs, inputs], and gives the exact weight transposed, the packed one,
    and its scales. `make_config` takes each kind of scale for gate_up, then for down."""
    gate_up, down = (
        [torch.stack(part) for part in zip(*map(quantise, weight), strict=True)]
        for weight in (base.gate_up, base.down)
    )
    scales = [one for pair in zip(gate_up[2:], down[2:], strict=True) for one in pair]
    held = HostWeights(backend, make_config(*scales), gate_up[1], down[1])
    return held, replace(base, gate_up=gate_up[0].mT.float(), down=down[0].mT.float())


def _gptq(base, bits):
    kind = {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}[bits]
    return _by_expert(
        base,
        MarlinExperts,
        lambda weight: marlin_utils_test.marlin_quantize(weight.T, kind, GROUP),
        partial(configs.gptq_marlin_moe_quant_config, weight_bits=bits, group_size=GROUP),
    )


def _awq(base):
    return _by_expert(
        base,
        MarlinExperts,
        lambda weight: marlin_utils_test.awq_marlin_quantize(weight.T, scalar_types.uint4, GROUP),
        partial(configs.int4_w4a16_moe_quant_config, block_shape=[0, GROUP]),
    )


def _fp8_on_marlin(base):
    quantise = partial(marlin_utils_fp8.marlin_quant_fp8_torch, group_size=-1)
    return _by_expert(base, MarlinExperts, quantise, configs.fp8_w8a16_moe_quant_config)


def _nvfp4(base):
    def config(gate_up, down, gate_up_global, down_global):
        return configs.nvfp4_w4a16_moe_quant_config(gate_up_global, down_global, gate_up, down)

    def quantise(weight):
        # The helper draws values of its own, up to the largest of each group.
        return marlin_utils_fp4.rand_marlin_weight_nvfp4_like(weight, 16)

    return _by_expert(base, MarlinExperts, quantise, config)


def _int4_on_triton(base):
    def quantise(weight):
        exact, codes, scales, _ = quant_utils.quantize_weights(
            weight.T, scalar_types.uint4b8, GROUP
        )
        codes = codes.T.to(torch.uint8)
        return exact, (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous(), scales.T.contiguous()

    config = partial(configs.int4_w4a16_moe_quant_config, block_shape=[0, GROUP])
    return _by_expert(base, TritonWNA16Experts, quantise, config)


def _int8(base):
    def quantise(weight):
        scales = weight.float().abs().amax(1, keepdim=True) / 127
        codes = (weight / scales).round()
        return (codes * scales).T, codes.to(torch.int8), scales

    scheme = {"a1_scale": None, "a2_scale": None, "per_act_token_quant": True}
    config = partial(configs.int8_w8a8_moe_quant_config, **scheme, per_out_ch_quant=True)
    return _by_expert(base, TritonExperts, quantise, config)


def _fp8_static(base):
    def scale(largest):
        return torch.tensor(largest / 448, device=base.down.device)

    return as_fp8(base, "tensor", a1_scale=scale(8), a2_scale=scale(64))


FORMATS = {
    "fp8_tensor": partial(as_fp8, scheme="tensor"),
    "fp8_static": _fp8_static,
    "fp8_channel": partial(as_fp8, scheme="channel"),
    "fp8_block": partial(as_fp8, scheme="block"),
    "int8": _int8,
    "triton_int4": _int4_on_triton,
    "marlin_mxfp4": as_mxfp4,
    "marlin_awq": _awq,
    "marlin_gptq4": partial(_gptq, bits=4),
    "marlin_gptq8": partial(_gptq, bits=8),
    "marlin_float8": _fp8_on_marlin,
    "marlin_nvfp4": _nvfp4,
}
