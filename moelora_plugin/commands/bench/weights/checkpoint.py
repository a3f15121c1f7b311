"""The engine benchmark's model configs and adapter files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file

from moelora_plugin.commands.bench.presets import Model, Preset
from moelora_plugin.commands.bench.weights.workload import DTYPE

_Sizes = Mapping[str, tuple[int, int]]  # inputs and outputs, by projection
Layout = Literal["per-expert", "fused", "shared-outer"]


@dataclass(frozen=True)
class AdapterFile:
    folder: Path
    tensors: int
    size: int
    weight_bytes: int  # without the header


def _family_config(model: Model) -> dict[str, Any]:
    preset = model.preset
    if model.trunk.family == "qwen3_moe":
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "moe_intermediate_size": preset.width,
            "num_experts": preset.experts,
            "norm_topk_prob": True,
        }
    # transformers' defaults are GPT-OSS's own for the sliding window and for YaRN.
    return {
        "architectures": ["GptOssForCausalLM"],
        "intermediate_size": preset.width,
        "num_local_experts": preset.experts,
    }


def int4_experts(group: int) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint whose other layers have 16 bits, as Kimi K2's."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"],
    }


def write_model(folder: Path, model: Model) -> None:
    """The engine draws the weights."""
    folder.mkdir()
    config = {
        **_family_config(model),
        "model_type": model.trunk.family,
        "dtype": str(DTYPE).removeprefix("torch."),
        "hidden_size": model.preset.hidden,
        "num_experts_per_tok": model.preset.top_k,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.trunk.heads,
        "num_key_value_heads": model.trunk.kv_heads,
        "head_dim": model.trunk.head_size,
        "vocab_size": model.vocabulary,
    }
    if model.base == "mxfp4":
        config["quantization_config"] = {"quant_method": "mxfp4"}
    elif model.base == "int4":
        config["quantization_config"] = int4_experts(group=128)
    elif model.base == "block-fp8":
        blocks = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        config["quantization_config"] = {"quant_method": "fp8", **blocks}
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(
    folder: Path,
    preset: Preset,
    layers: int,
    rank: int,
    *,
    attention: _Sizes | None = None,
    layout: Layout = "per-expert",
) -> AdapterFile:
    """Stock reads only one of PEFT's two layouts for each model. Shared-outer is as Tinker's."""
    folder.mkdir()
    generator, tensors = torch.Generator().manual_seed(0), {}

    def draw(modules: list[str], side: str, *size: int) -> None:
        drawn = (0.02 * torch.randn(len(modules), *size, generator=generator)).bfloat16()
        for layer in range(layers):
            prefix = f"base_model.model.model.layers.{layer}"
            for module, factor in zip(modules, drawn.roll(layer, 0), strict=True):
                tensors[f"{prefix}.{module}.lora_{side}.weight"] = factor.clone()

    def add(modules: list[str], inputs: int, outputs: int, rank: int) -> None:
        draw(modules, "A", rank, inputs)
        draw(modules, "B", outputs, rank)

    hidden, width, targets = preset.hidden, preset.width, list(attention or ())
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4 * rank, "target_modules": targets}
    if layout == "fused":
        add(["mlp.experts.base_layer"], hidden, 2 * width, preset.experts * rank)
        add(["mlp.experts"], width, hidden, preset.experts * rank)
        parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config.update(target_parameters=parameters, peft_version="0.19.0")
    elif layout == "shared-outer":
        draw(["mlp.experts.w1", "mlp.experts.w3"], "A", 1, rank, hidden)
        draw(["mlp.experts.w1", "mlp.experts.w3"], "B", preset.experts, width, rank)
        draw(["mlp.experts.w2"], "A", preset.experts, rank, width)
        draw(["mlp.experts.w2"], "B", 1, hidden, rank)
        targets += ["w1", "w2", "w3"]
    else:
        for name in ("gate_proj", "up_proj", "down_proj"):
            modules = [f"mlp.experts.{expert}.{name}" for expert in range(preset.experts)]
            inputs, outputs = (width, hidden) if name == "down_proj" else (hidden, width)
            add(modules, inputs, outputs, rank)
            targets.append(name)
    for name, (inputs, outputs) in (attention or {}).items():
        add([f"self_attn.{name}"], inputs, outputs, rank)
    weights = folder / "adapter_model.safetensors"
    save_file(tensors, weights)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
    return AdapterFile(folder, len(tensors), weights.stat().st_size, weight_bytes)
