"""Expert weights as vLLM's backends hold them, for a layer with no engine around it."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal

import torch
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import (
    prepare_moe_mxfp4_layer_for_marlin,
)

from moelora_kernels.moe.layer import BaseWeights
from moelora_plugin.commands.bench.weights.number_formats import round_to_fp8, round_to_mxfp4

_FP8_BLOCK = 128


@dataclass(frozen=True)
class HostWeights:
    backend: type
    config: Any  # the host's FusedMoEQuantConfig, which holds scales and biases
    gate_up: torch.Tensor
    down: torch.Tensor

    @classmethod
    def plain(cls, base: BaseWeights) -> "HostWeights":
        config = configs.biased_moe_quant_config(base.gate_up_bias, base.down_bias)
        return cls(TritonExperts, config, base.gate_up, base.down)


def as_fp8(
    base: BaseWeights, scheme: Literal["tensor", "channel", "block"], **input_scales: torch.Tensor
) -> tuple[HostWeights, BaseWeights]:
    """The quantised weights, and the float32 values that they stand for."""
    rounded, scales = [], []
    for weight in (base.gate_up, base.down):
        _, outputs, inputs = weight.shape
        blocks = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": (_FP8_BLOCK,) * 2}
        rounded.append(one := round_to_fp8(weight, blocks[scheme]))
        scales.append(one.scales.flatten() if scheme == "tensor" else one.scales.contiguous())
    config = configs.fp8_w8a8_moe_quant_config(
        *scales,
        w1_bias=base.gate_up_bias,
        w2_bias=base.down_bias,
        per_act_token_quant=scheme == "channel",
        per_out_ch_quant=scheme == "channel",
        block_shape=[_FP8_BLOCK, _FP8_BLOCK] if scheme == "block" else None,
        **input_scales,
    )
    gate_up, down = rounded
    held = HostWeights(TritonExperts, config, gate_up.values, down.values)
    return held, replace(base, gate_up=gate_up.exact, down=down.exact)


def as_mxfp4(base: BaseWeights) -> tuple[HostWeights, BaseWeights]:
    """As `as_fp8`, on Marlin. That needs a GPU, bfloat16, and sizes that fill its tiles."""
    gate_up, down = round_to_mxfp4(base.gate_up), round_to_mxfp4(base.down)
    packed_gate_up, packed_down, *scales_and_biases = prepare_moe_mxfp4_layer_for_marlin(
        SimpleNamespace(params_dtype=base.down.dtype),
        *(gate_up.values, down.values, gate_up.scales, down.scales),
        *(base.gate_up_bias, base.down_bias),
    )
    config = configs.mxfp4_w4a16_moe_quant_config(*scales_and_biases)
    held = HostWeights(MarlinExperts, config, packed_gate_up, packed_down)
    return held, replace(base, gate_up=gate_up.exact, down=down.exact)
