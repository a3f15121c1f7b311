"""Each weight format of the host's experts: what the host holds, and what that stands for."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from layer_cases import round_to_int4, two_to_a_byte
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import (
    TritonExperts,
    TritonWNA16Experts,
)
from vllm.model_executor.layers.quantization.utils import (
    humming,
    marlin_utils_fp4,
    marlin_utils_fp8,
    marlin_utils_test,
    quant_utils,
)
from vllm.scalar_type import scalar_types

from moelora_patches.vllm.drivers.host_weights import HostWeights, as_fp8, as_mxfp4
from moelora_plugin.commands.bench.weights.number_formats import round_to_mxfp4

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


def _checkpoint_layer(base, quantise):
    """`quantise` takes all experts, and gives the exact weight and the tensors by their names."""
    layer, exact = torch.nn.Module(), {}
    for prefix, name in (("w13", "gate_up"), ("w2", "down")):
        exact[name], tensors = quantise(getattr(base, name))
        if (bias := getattr(base, f"{name}_bias")) is not None:
            tensors["bias"] = bias.clone()
        for part, tensor in tensors.items():
            setattr(layer, f"{prefix}_{part}", torch.nn.Parameter(tensor, requires_grad=False))
    return layer, replace(base, **exact)


def _on_humming(base, quantise, input_schema=None, **checkpoint):
    layer, exact = _checkpoint_layer(base, quantise)
    experts, hidden, width = base.down.shape
    layer.params_dtype, layer.layer_name = base.down.dtype, "experts"
    layer.moe_config = SimpleNamespace(
        num_local_experts=experts,
        hidden_dim=hidden,
        intermediate_size_per_partition=width,
        has_bias=base.down_bias is not None,
        activation=SimpleNamespace(is_gated=True),
        is_lora_enabled=True,
    )
    humming.convert_to_humming_moe_kernel_format(layer, checkpoint, input_schema=input_schema)
    config = humming.get_humming_moe_quant_config(layer)
    return HostWeights(HummingIndexedExperts, config, layer.w13_weight, layer.w2_weight), exact


def _int4_tensors(weight):
    values, scales, exact = round_to_int4(weight, 128)
    return exact, {"weight_packed": values, "weight_scale": scales}


def _awq_tensors(weight):
    def one(matrix):
        exact, codes, scales, zeros = quant_utils.quantize_weights(
            matrix.T, scalar_types.uint4, GROUP, zero_points=True
        )
        return exact.T, scales, *(quant_utils.awq_pack(t, 4, *t.shape) for t in (codes, zeros))

    exact, *tensors = (torch.stack(part) for part in zip(*map(one, weight), strict=True))
    return exact.float(), dict(zip(("scales", "qweight", "qzeros"), tensors, strict=True))


def _mxfp4_tensors(weight):
    values, scales, exact = round_to_mxfp4(weight)
    return exact, {"weight": values, "weight_scale": scales}


def _nvfp4_tensors(weight):
    groups = weight.float().unflatten(2, (-1, 16))
    by_expert = groups.abs().amax((1, 2, 3), keepdim=True) / (6 * 448)
    by_group = (groups.abs().amax(3, keepdim=True) / (6 * by_expert)).to(torch.float8_e4m3fn)
    scales, grid = by_group.float() * by_expert, groups.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    steps = ((groups / scales).abs()[..., None] - grid).abs().argmin(4)
    return (grid[steps].copysign(groups) * scales).flatten(2), {
        "weight": two_to_a_byte(steps + 8 * (groups < 0)),
        "weight_scale": by_group[..., 0],
        "weight_scale_2": by_expert.flatten(),
    }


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
    "humming_int4": partial(
        _on_humming,
        quantise=_int4_tensors,
        quant_method="compressed-tensors",
        format="pack-quantized",
        type="int",
        num_bits=4,
        strategy="group",
        group_size=128,
    ),
    "humming_awq": partial(
        _on_humming, quantise=_awq_tensors, quant_method="awq", bits=4, group_size=GROUP
    ),
    "humming_mxfp4": partial(_on_humming, quantise=_mxfp4_tensors, quant_method="gpt_oss_mxfp4"),
    "humming_nvfp4": partial(
        _on_humming, quantise=_nvfp4_tensors, quant_method="modelopt", quant_algo="nvfp4"
    ),
}
