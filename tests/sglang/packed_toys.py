"""Tiny checkpoints in integers, FP8 and NVFP4. Their references hold the exact values."""

import json
from functools import partial
from pathlib import Path

import torch
from parity import Toy
from quantised_toys import _fp8_blocks, _per_expert
from safetensors.torch import save_file
from toy_models import LAYERS

from moelora_plugin.commands.bench.weights.number_formats import round_to_mxfp4

GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def words(codes, order=slice(None)):
    """Eight codes of the last axis in each int32, the first in its lowest bits."""
    return (codes.long().unflatten(-1, (-1, 8))[..., order] << torch.arange(0, 32, 4)).sum(-1).int()


def _int4(weight, layout):
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    zeros = torch.randint(7, 9, scales.shape) if layout == "awq" else torch.full(scales.shape, 8)
    codes = (groups / scales).round() + zeros

    def tensors(rows):
        own, own_scales, own_zeros = (one[rows].flatten(1) for one in (codes, scales, zeros))
        if layout == "compressed":
            parts = {"weight_packed": words(own), "weight_scale": own_scales}
            return parts | {"weight_shape": torch.tensor(own.shape)}
        if layout == "awq":
            parts = {"qweight": words(own.T, AWQ_ORDER), "qzeros": words(own_zeros.T, AWQ_ORDER)}
        else:
            parts = {"qweight": words(own).T, "qzeros": words(own_zeros.T - 1)}
            parts["g_idx"] = torch.arange(own.shape[1], dtype=torch.int32) // GROUP
        return parts | {"scales": own_scales.T}

    return ((codes - zeros) * scales).flatten(1), tensors


def _by_row(weight, dtype):
    is_float = dtype.is_floating_point
    scales = weight.abs().amax(1, keepdim=True) / (448 if is_float else 127)
    values = (weight / scales if is_float else (weight / scales).round()).to(dtype)
    return values.float() * scales, lambda at: {"weight": values[at], "weight_scale": scales[at]}


def _static_fp8(weight):
    scale = weight.abs().max() / 448
    values, scales = (weight / scale).to(torch.float8_e4m3fn), {"weight_scale": scale}
    scales["input_scale"] = torch.tensor(0.02)
    return values.float() * scale, lambda at: {"weight": values[at], **scales}


def _nvfp4(weight):
    groups, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / 6 / 448
    scales = (groups.abs().amax(2, keepdim=True) / 6 / whole).to(torch.float8_e4m3fn)
    codes = ((groups / scales.float() / whole)[..., None] - FP4).abs().argmin(-1)
    values = words(codes.flatten(1)).view(torch.uint8)
    shared = {"weight_scale_2": whole, "input_scale": torch.tensor(1.0)}
    exact = (FP4[codes] * scales.float() * whole).flatten(1)
    return exact, lambda at: {"weight": values[at], "weight_scale": scales[at, :, 0], **shared}


def _compressed_nvfp4(weight):
    exact, modelopt = _nvfp4(weight)

    def tensors(rows):
        own = modelopt(rows)
        parts = {"weight_packed": own["weight"], "weight_scale": own["weight_scale"]}
        whole = {"weight_global_scale": 1 / own["weight_scale_2"][None]}
        return parts | whole | {"input_global_scale": torch.ones(1)}

    return exact, tensors


def _mxfp4(weight):
    values, scales, exact = (one[0] for one in round_to_mxfp4(weight[None]))
    values, scales = values.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    return exact, lambda at: {"weight": values[at], "weight_scale_inv": scales[at]}


def _int8_blocks(weight):
    blocks = weight.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 127
    values = (blocks / scales).round()

    def tensors(rows):
        own = scales[rows.start // GROUP : rows.stop // GROUP, 0, :, 0]
        return {"weight": values.view(weight.shape)[rows].to(torch.int8), "weight_scale_inv": own}

    return (values * scales).view(weight.shape), tensors


def _compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


_INT4 = {"bits": 4, "group_size": GROUP}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_IN_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_MIXED = {
    f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}
    for layer in range(LAYERS)
}
_SCHEMES = {
    "awq": (partial(_int4, layout="awq"), _INT4 | {"zero_point": True, "version": "gemm"}),
    "gptq": (partial(_int4, layout="gptq"), _INT4 | {"desc_act": False, "sym": True}),
    "compressed_int4": (
        partial(_int4, layout="compressed"),
        _compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": GROUP}),
    ),
    "compressed_fp8": (
        partial(_by_row, dtype=torch.float8_e4m3fn),
        _compressed("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | _BY_TOKEN),
    ),
    "static_fp8": (_static_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8_128": (partial(_fp8_blocks, size=128), _IN_BLOCKS),
    "mxfp4_in_fp8": (_mxfp4, _IN_BLOCKS | {"routed_experts_quant_method": "mxfp4"}),
    "blockwise_int8": (
        _int8_blocks,
        {"activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2},
    ),
    "mixed": (
        _nvfp4,
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED},
    ),
    "minimax_m3_nvfp4": (_compressed_nvfp4, {}),
    "w8a8_int8": (partial(_by_row, dtype=torch.int8), {}),
    "nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
}


def packed_toy(family, scheme, folder, with_linears=False):
    toy, (quantise, settings), saved, plain = Toy(family, folder), _SCHEMES[scheme], {}, []
    torch.manual_seed(0)
    for name, weight in toy.model(None).state_dict().items():
        module = name.removesuffix(".weight")
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            saved.update(_per_expert(name, weight, quantise))
        elif with_linears and name.endswith("_proj.weight"):
            exact, tensors = quantise(weight)
            weight.copy_(exact)
            saved |= {f"{module}.{part}": one for part, one in tensors(slice(None)).items()}
        else:
            saved[name] = weight
            plain += [module] * (weight.ndim == 2 and "embed" not in name)
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in saved.items()}
    save_file(copies, Path(toy.path, "model.safetensors"), metadata={"format": "pt"})
    described = {"quant_method": scheme, "ignore": plain, "modules_to_not_convert": plain}
    described |= {"ignored_layers": plain} if scheme == "blockwise_int8" else {}
    config = Path(toy.path, "config.json")
    changes = {"quantization_config": described | settings}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return toy
