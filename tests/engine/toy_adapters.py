"""Random adapters in each layout. PEFT writes every file, and computes every reference."""

import copy
import warnings
import zlib

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

_BOTH = ["experts.gate_up_proj", "experts.down_proj"]
# The families whose routed experts and router PEFT's "all-linear" reaches by itself.
_CONVERTED = ("qwen3_moe", "mixtral", "glm4_moe")
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_SOME_TOKENS = [*range(61, 0, -3)]
# Each has LoRA on one projection, which PEFT requires. It is left at 0 where that is `_IDLE`.
_IDLE = {"target_modules": ["v_proj"]}
EXTRAS = {
    "dora": {"use_dora": True, "target_modules": _ATTENTION, "lora_alpha": 12},
    "dora_head": {"use_dora": True, "target_modules": ["k_proj", "lm_head"], "bias": "all"},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj", "o_proj", "lm_head"]},
    "biases": _IDLE | {"bias": "all"},
    "whole_router": _IDLE | {"modules_to_save": ["mlp.gate", "mlp.router"]},
    "whole_embedding": _IDLE | {"modules_to_save": ["embed_tokens"]},
    "whole_head": _IDLE | {"modules_to_save": ["lm_head"]},
    "whole_both": {"target_modules": _ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]},
    "whole_norms": _IDLE | {"modules_to_save": ["input_layernorm", "q_norm", "model.norm"]},
    "token_rows": _IDLE | {"trainable_token_indices": _SOME_TOKENS},
    "rows_of_both": _IDLE
    | {"trainable_token_indices": {"embed_tokens": _SOME_TOKENS, "lm_head": [*range(20, 50)]}},
    "rows_and_head": {"target_modules": ["lm_head"], "trainable_token_indices": _SOME_TOKENS},
    "embedding_and_head": {"target_modules": ["embed_tokens", "lm_head"]},
    "final_norm": {"target_modules": ["o_proj"], "modules_to_save": ["model.norm"]},
    "kv_b": {"target_modules": ["kv_b_proj"], "r": 5},
    "kv_b_and_router": {"target_modules": ["kv_b_proj"], "modules_to_save": ["mlp.gate"]},
    "kv_b_and_others": {"target_modules": ["kv_b_proj", "q_b_proj", "o_proj"], "r": 16},
}


def make_adapter(name, base, path):
    """Saves the adapter `name` at `path`, and returns a float32 model that has it."""
    torch.manual_seed(zlib.crc32(name.encode()))
    model = copy.deepcopy(base)
    family = base.config.model_type
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        if name.startswith("per_expert"):
            return _per_expert(name, model, path)
        if name == "shared_and_routed":
            # For a family that they know, PEFT 0.19 and 0.20 mangle the target regex.
            model.config.model_type = "unconverted"
        if name in EXTRAS:
            return _with_extras(model, LoraConfig(**{"r": 4, **EXTRAS[name]}), path)
        settings = _fused_settings(name, family)
        if family == "nemotron_h" and settings.get("target_parameters"):  # it has no gate
            names = settings["target_parameters"]
            settings["target_parameters"] = [one.replace("gate_up", "up") for one in names]
            settings["exclude_modules"] = ["out_proj"]  # PEFT refuses it in a Mamba layer
        return _saved(model, LoraConfig(**settings), path)


def _fused_settings(name, family):
    experts_only = {"target_modules": [], "target_parameters": _BOTH}
    with_attention = {"r": 8, "target_modules": ["q_proj", "o_proj"], "target_parameters": _BOTH}
    return {
        "fused_with_attention": {
            "r": 8,
            "lora_alpha": 4,
            "use_rslora": True,
            "target_modules": ["q_proj", "v_proj", "o_proj"],
            "target_parameters": _BOTH,
            "rank_pattern": {"experts.down_proj": 3},
            "alpha_pattern": {"experts.gate_up_proj": 12},
        },
        "all_linear": {
            "r": 16,
            "lora_alpha": 32,
            "target_modules": "all-linear",
            "target_parameters": None if family in _CONVERTED else _BOTH,
        },
        "linear_only": {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
        "linear_sparse": {"r": 1, "target_modules": ["k_proj", "up_proj", "down_proj"]},
        "linear_attention": {
            "r": 4,
            "target_modules": r".*\.(in_proj_(qkv|z|a|b)|linear_attn\.out_proj|[kv]_proj)",
        },
        "tower": {"r": 4, "target_modules": ["linear_fc1"]},
        "fused_again": with_attention,
        "fused_once_more": with_attention,
        "fused": experts_only | {"r": 8, "lora_alpha": 16},
        "shared_and_routed": {
            "r": 4,
            "lora_alpha": 8,
            "target_modules": r".*\.shared_experts?\.(gate|up|down)_proj",
            "target_parameters": _BOTH,
        },
        # PEFT saves both of these under the same keys.
        "gate_up_only": experts_only | {"r": 5, "target_parameters": _BOTH[:1]},
        "down_only": experts_only | {"r": 1, "lora_alpha": 2, "target_parameters": _BOTH[1:]},
        "rank_32": experts_only | {"r": 32},
    }[name]


def _saved(model, config, path):
    adapted = get_peft_model(model, config)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            torch.nn.init.normal_(a, std=a.shape[1] ** -0.5)
            # Whatever its rank and scale, the change is half the size of the weight.
            std = 0.5 / layer.r["default"] ** 0.5 / layer.scaling["default"]
            torch.nn.init.normal_(b, std=std)
            for magnitude in layer.lora_magnitude_vector.parameters():
                magnitude.data *= 0.5 + torch.rand_like(magnitude)
    adapted.save_pretrained(path, save_embedding_layers=False)
    return adapted.eval()


def _with_extras(model, config, path):
    """Moves every parameter that PEFT would train, as far as its own size."""
    adapted = get_peft_model(model, config)
    for key, weight in adapted.named_parameters():
        is_idle = ".lora_" in key and config.target_modules == {"v_proj"}
        if is_idle or not weight.requires_grad or ".experts." in key:  # PEFT saves none of theirs
            continue
        if "magnitude" in key or "norm" in key:
            weight.data *= 0.5 + torch.rand_like(weight)
        else:
            size = 0.3 if weight.ndim == 1 else float(weight.data.std()) or 0.1
            weight.data += size * torch.randn_like(weight)
    adapted.save_pretrained(path)
    return adapted.eval()


def _per_expert(adapter, model, path):
    """Gives PEFT the modules of transformers 4, one per projection, as views of fused weights."""
    if model.config.model_type in ("mixtral", "granitemoe"):
        block, (gate, up, down) = "block_sparse_moe", ("w1", "w3", "w2")
    else:
        block = "mixer" if model.config.model_type == "nemotron_h" else "mlp"
        gate, up, down = "gate_proj", "up_proj", "down_proj"
    unfused, views = torch.nn.Module(), {}
    for index, layer in enumerate(model.model.layers):
        experts = next((m for key, m in layer.named_modules() if key.endswith(".experts")), None)
        for expert, last in enumerate([] if experts is None else experts.down_proj.data):
            if hasattr(experts, "gate_up_proj"):
                weights = dict(
                    zip((gate, up), experts.gate_up_proj.data[expert].chunk(2), strict=True)
                )
            else:
                weights = {up: experts.up_proj.data[expert]}
            for projection, weight in (weights | {down: last}).items():
                name = f"model.layers.{index}.{block}.experts.{expert}.{projection}"
                views[name] = weight
                _add_linear(unfused, name, weight)
    plain = {"r": 4, "lora_alpha": 8, "target_modules": [gate, up, down]}
    patterns = {"rank_pattern": {down: 6, rf"experts\.1\.{gate}": 2}, "alpha_pattern": {up: 3}}
    some_experts = rf".*\.experts\.([0-4]\.{up}|[3-6]\.{down})"
    settings = {
        "per_expert": plain | patterns,
        "per_expert_plain": plain,
        "per_expert_dora": plain | patterns | {"use_dora": True},
        "per_expert_sparse_dora": {"r": 2, "target_modules": some_experts, "use_dora": True},
        "per_expert_sparse": {"r": 2, "target_modules": some_experts},
    }
    config = LoraConfig(**settings[adapter])
    merged = _saved(unfused, config, path).merge_and_unload()
    for name, view in views.items():
        view.copy_(merged.get_submodule(name).weight.data)
    return model


def _add_linear(root, name, weight):
    *parents, leaf = name.split(".")
    for part in parents:
        if not hasattr(root, part):
            root.add_module(part, torch.nn.Module())
        root = getattr(root, part)
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight.clone()
    root.add_module(leaf, linear)
