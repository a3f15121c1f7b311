"""The engine benchmark's model config and adapter file."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from moelora_plugin.bench.presets import Preset


@dataclass(frozen=True)
class AdapterFile:
    folder: Path
    tensors: int
    size: int


def write_model(folder: Path, preset: Preset, layers: int) -> None:
    """Qwen3-30B-A3B's trunk around the preset's experts. The engine draws the weights."""
    folder.mkdir()
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": preset.hidden,
        "moe_intermediate_size": preset.width,
        "num_experts": preset.experts,
        "num_experts_per_tok": preset.top_k,
        "norm_topk_prob": True,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        # Scaled with the depth, so that the head keeps its share of a 48-layer step.
        "vocab_size": 151936 * layers // 48 // 64 * 64,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(folder: Path, preset: Preset, layers: int, rank: int) -> AdapterFile:
    """PEFT's per-expert layout, which stock reads with no flag."""
    folder.mkdir()
    hidden, width = preset.hidden, preset.width
    sizes = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for projection, (inputs, outputs) in sizes.items():
        for side, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
            drawn = (0.02 * torch.randn(preset.experts, *size, generator=generator)).bfloat16()
            for layer in range(layers):
                prefix = f"base_model.model.model.layers.{layer}.mlp.experts"
                for expert, factor in enumerate(drawn.roll(layer, 0)):
                    tensors[f"{prefix}.{expert}.{projection}.lora_{side}.weight"] = factor.clone()
    weights = folder / "adapter_model.safetensors"
    save_file(tensors, weights)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4 * rank, "target_modules": list(sizes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return AdapterFile(folder, len(tensors), weights.stat().st_size)
