"""Tiny checkpoints with quantised experts. Their reference models hold the dequantised weights."""

import json
import statistics
from pathlib import Path

import torch
from layer_cases import round_to_int4, uneven
from parity import Toy
from safetensors.torch import save_file
from toy_models import LAYERS

from moelora_plugin.commands.bench.weights.checkpoint import int4_experts
from moelora_plugin.commands.bench.weights.number_formats import round_to_fp8, round_to_mxfp4
from moelora_plugin.demo.reference import score

_GROUP = 32  # the toys' width is three of these, which Marlin pads to four
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def _fp8(gate_up_or_down):
    """One scale for gate and up together: the host would round them again to get one."""
    values, scales, exact = round_to_fp8(gate_up_or_down[None], gate_up_or_down.shape)
    return exact[0], lambda rows: {"weight": values[0, rows], "weight_scale": scales.view(())}


def _fp8_blocks(weight, size=_GROUP):
    if size > _GROUP:  # or such large blocks would all have nearly the same scale
        weight = uneven(weight[None])[0] / 1.6
    values, scales, exact = round_to_fp8(weight[None], (size, size))

    def tensors(rows):
        blocks = slice(rows.start // size, rows.stop // size)
        return {"weight": values[0, rows], "weight_scale_inv": scales[0, blocks]}

    return exact[0], tensors


def _int4(weight, *, is_awq):
    from vllm.model_executor.layers.quantization.utils import quant_utils as host
    from vllm.scalar_type import scalar_types

    kind = scalar_types.uint4 if is_awq else scalar_types.uint4b8
    exact, codes, scales, zeros = host.quantize_weights(weight.T.half(), kind, _GROUP, is_awq)

    def tensors(rows):
        own, own_scales = codes[:, rows], scales[:, rows]
        if is_awq:
            packed = host.awq_pack(own, 4, *own.shape)
            packed_zeros = host.awq_pack(zeros[:, rows], 4, *own_scales.shape)
        else:
            packed = host.gptq_pack(own, 4, *own.shape)
            packed_zeros = host.pack_cols(torch.full(own_scales.shape, 7), 4, *own_scales.shape)
        return {"qweight": packed, "qzeros": packed_zeros, "scales": own_scales}

    return exact.T, tensors


def _compressed_int4(weight):
    values, scales, exact = round_to_int4(weight[None].bfloat16(), _GROUP)
    return exact[0], lambda rows: {
        "weight_packed": values[0, rows],
        "weight_scale": scales[0, rows],
    }


def _per_expert(name, weights, quantise):
    prefix, _, kind = name.rpartition(".")
    projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
    rows = weights.shape[1] // len(projections)
    for expert, weight in enumerate(weights):
        exact, tensors = quantise(weight)
        weight.copy_(exact)
        for at, projection in enumerate(projections):
            for part, tensor in tensors(slice(at * rows, (at + 1) * rows)).items():
                yield f"{prefix}.{expert}.{projection}.{part}", tensor


def _mxfp4(name, weights):
    """GPT-OSS holds its weights transposed, and its checkpoints do not."""
    values, scales, exact = round_to_mxfp4(weights.mT)
    weights.copy_(exact.mT)
    yield f"{name}_blocks", values.unflatten(2, (-1, 16))
    yield f"{name}_scales", scales


_SCHEMES = {
    "fp8": (
        lambda *named: _per_expert(*named, _fp8),
        {
            "activation_scheme": "dynamic",
            "ignored_layers": [
                f"model.layers.{layer}.{module}"
                for layer in range(LAYERS)
                for module in ("mlp.gate", *(f"self_attn.{one}" for one in _ATTENTION))
            ],
        },
    ),
    "fp8_block": (
        lambda *named: _per_expert(*named, _fp8_blocks),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_GROUP] * 2},
    ),
    "fp8_128": (
        lambda *named: _per_expert(*named, lambda weight: _fp8_blocks(weight, 128)),
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)],
        },
    ),
    "awq": (
        lambda *named: _per_expert(*named, lambda weight: _int4(weight, is_awq=True)),
        {"bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"},
    ),
    "gptq": (
        lambda *named: _per_expert(*named, lambda weight: _int4(weight, is_awq=False)),
        {"bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True},
    ),
    "compressed": (lambda *named: _per_expert(*named, _compressed_int4), int4_experts(_GROUP)),
    "mxfp4": (_mxfp4, {}),
}


def quantised_toy(family, scheme, dtype, folder):
    """The linear layers are quantised only in FP8 with blocks."""
    toy, (quantise, settings) = Toy(family, folder), _SCHEMES[scheme]
    saved = {}
    for name, weight in toy.model(None).state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            saved.update(quantise(name, weight))
        elif "weight_block_size" in settings and name.endswith("_proj.weight"):
            exact, tensors = _fp8_blocks(weight, settings["weight_block_size"][0])
            weight.copy_(exact)
            parts = tensors(slice(0, len(weight))).items()
            saved |= {name.removesuffix("weight") + part: tensor for part, tensor in parts}
        else:
            saved[name] = weight.to(dtype)
            weight.copy_(saved[name])
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in saved.items()}
    save_file(copies, Path(toy.path, "model.safetensors"), metadata={"format": "pt"})
    config = Path(toy.path, "config.json")
    described = {"quantization_config": {"quant_method": scheme, **settings}}
    config.write_text(json.dumps(json.loads(config.read_text()) | described))
    return toy


def typical_distance(model, tokens, reported):
    """The median over positions: at this precision, a few tokens go to another expert."""
    rows = score(model, tokens).logprobs[:-1]
    return statistics.median(
        max(abs(float(row[token]) - value) for token, value in entries.items())
        for row, entries in zip(rows, reported, strict=True)
    )


def assert_typically_near(engine, toy, cases, tolerance):
    for case, (tokens, logprobs) in zip(cases, engine.generate(cases), strict=True):
        distance, from_base = (
            typical_distance(toy.model(adapter), case.prompt + tokens, logprobs)
            for adapter in (case.adapter, None)
        )
        print(f"{case.adapter}: {distance:.4f} from PEFT, {from_base:.2f} from the base model")
        assert distance < tolerance
        assert case.adapter is None or from_base > 3 * tolerance
