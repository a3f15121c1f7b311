"""Shrinks a family's default config, and makes what is saved look like a real checkpoint."""

import json
import re

import torch
from judging import VOCABULARY
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

MAX_LENGTH = 128
_EXPERTS = 8
_WIDTH = 96  # neither the hidden size nor half of it, so that axes cannot be mixed up


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# Every config gets these. `_LANGUAGE` and `_TOWER` change only the fields that a config has.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LANGUAGE = {
    **COMMON,
    **_all(_EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    **_all(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **_all(_WIDTH, "moe_intermediate_size expert_ffn_hidden_size"),
    **_all(192, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_all(16, "sliding_window sliding_window_size"),
    "head_dim": 64,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_TOWER = {
    **_all(1, "depth num_hidden_layers encoder_layers"),
    **_all(64, "hidden_size intermediate_size d_model encoder_ffn_dim"),
    **_all(2, "num_heads num_attention_heads num_key_value_heads encoder_attention_heads"),
    **_all(COMMON["hidden_size"], "out_hidden_size text_hidden_size output_dim"),
    "deepstack_visual_indexes": [0],
}


def _shrunk(default, sizes):
    fields = {name for name, value in default.to_dict().items() if value or "window" not in name}
    return {name: value for name, value in sizes.items() if name in fields}


def tiny_config(recipe):
    kind = CONFIG_MAPPING[recipe.model_type]
    default = kind()
    if "text_config" not in kind.sub_configs:
        return kind(**_shrunk(default, _LANGUAGE) | recipe.config)
    parts = {"text_config": _shrunk(default.text_config, _LANGUAGE) | recipe.config}
    for name in kind.sub_configs.keys() - {"text_config"}:
        if (tower := getattr(default, name, None)) is not None:
            parts[name] = _shrunk(tower, _TOWER) | recipe.outer.get(name, {})
    return kind(**{"tie_word_embeddings": False} | recipe.outer | parts)


def renamed(name, recipe):
    for pattern, replacement in recipe.renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def save(weights, folder, recipe):
    stacks = {}
    for name, weight in weights.items():
        if recipe.transposed and re.search(recipe.transposed, name):
            weight = weight.mT.contiguous()
        stacks.setdefault(renamed(name, recipe), []).append(weight)
    tensors = {name: torch.stack(s) if len(s) > 1 else s[0].clone() for name, s in stacks.items()}
    save_file(tensors, folder / "model.safetensors")


def amend(folder, recipe):
    if recipe.renames or recipe.transposed:
        save(load_file(folder / "model.safetensors"), folder, recipe)
    path = folder / "config.json"
    fields = json.loads(path.read_text()) | {"architectures": [recipe.architecture]}
    for name, value in recipe.saved.items():
        is_nested = name.endswith("_config") and name in fields
        fields[name] = fields[name] | value if is_nested else value
    path.write_text(json.dumps(fields))
