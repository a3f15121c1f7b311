"""Tiny random models of each family, saved in float16 and kept in float32 as the reference."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from moelora_plugin.demo.toy_model import make_tokenizer

VOCABULARY = 64
MAX_LENGTH = 192
LAYERS = 2
_EXPERTS = 8
# Not a power of two, and neither the hidden size nor half of it, so that axes cannot be mixed up.
_WIDTH = 96

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "max_position_embeddings": MAX_LENGTH,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_FAMILIES = {
    "qwen3_moe": {"num_experts": _EXPERTS, "moe_intermediate_size": _WIDTH, "norm_topk_prob": True},
    **{name: {} for name in ("qwen3", "llama", "phi3")},  # with no experts
    "mixtral": {"num_local_experts": _EXPERTS},
    "granitemoe": {
        "num_local_experts": _EXPERTS,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.75,
    },
    "qwen2_moe": {
        "num_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "shared_expert_intermediate_size": 160,
    },
    "glm4_moe": {
        "n_routed_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.5,
        "n_group": 2,  # vLLM places experts round-robin only if they come in groups
        "topk_group": 2,
    },
    "olmoe": {"num_experts": _EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
        "routed_scaling_factor": 1.5,
    },
    "qwen3_next": {
        "num_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "shared_expert_intermediate_size": 160,
        "layer_types": ["full_attention"] * LAYERS,
    },
    "qwen3_5_moe": {
        "num_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "shared_expert_intermediate_size": 160,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
            "partial_rotary_factor": 0.25,
        },
    },
    "nemotron_h": {
        "n_routed_experts": _EXPERTS,
        "moe_intermediate_size": _WIDTH,
        "moe_shared_expert_intermediate_size": 160,
        "num_hidden_layers": 2 * LAYERS,
        "layers_block_type": ["full_attention", "moe"] * LAYERS,
    },
    "llama4_text": {
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 160,
        "attention_chunk_size": None,
    },
    "gpt_oss": {
        "num_local_experts": _EXPERTS,
        "sliding_window": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 2.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": MAX_LENGTH // 2,
        },
    },
}
_FAMILIES["qwen3_vl_moe"] = _FAMILIES["qwen3_moe"] | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_FAMILIES["glm4_moe_lite"] = _FAMILIES["deepseek_v3"] | {
    "mlp_layer_types": ["dense", "sparse"],
    "first_k_dense_replace": 1,
}
_FAMILIES["deepseek_v2"] = _FAMILIES["deepseek_v3"] | {
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "n_shared_experts": 2,
    "norm_topk_prob": False,
}
_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
}
# With the layers that only a GPU can serve, at sizes that vLLM's kernels for them take.
_WHOLE = {
    "deepseek_v3": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "mamba_num_heads": 4,
        "n_groups": 2,
        "chunk_size": 64,
    },
}


# These also have norms whose weights are not all 1.
_VARIANTS = {
    "normed": {},
    "tied": {"tie_word_embeddings": True},
    "wide": {"hidden_size": 256},  # DeepEP moves rows of whole 512 bytes
    "in_triton": {"kv_lora_rank": 256, "qk_rope_head_dim": 32, "head_dim": 32},  # for SGLang
    "in_blocks": {"hidden_size": 256, "moe_intermediate_size": 128, "num_key_value_heads": 4},
    "wide_experts": {"moe_intermediate_size": 512},
    "ungrouped": {"num_key_value_heads": 4},
}


def make_model(name, path):
    """`name` is a family, followed by nothing, a variant, or for one of `_WHOLE`, "-whole"."""
    torch.manual_seed(0)
    family, _, variant = name.partition("-")
    changes = _WHOLE[family] if variant == "whole" else _VARIANTS.get(variant, {})
    settings = _COMMON | _FAMILIES[family] | changes
    has_tower = family in ("qwen3_5_moe", "qwen3_vl_moe")
    if has_tower:
        settings = {"text_config": settings, "vision_config": _TOWER, "tie_word_embeddings": False}
    config = AutoConfig.for_model(family, **settings)
    model = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    # The default weights are so small that experts would hardly touch the output.
    for key, weight in model.named_parameters():
        if "embed" in key or "sinks" in key:
            torch.nn.init.normal_(weight, std=0.12 if variant == "tied" else 1)
        elif key.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
        elif "conv1d" in key:
            torch.nn.init.normal_(weight, std=0.5)
        elif "norm" not in key:
            inputs = (
                weight.shape[-1] if variant == "whole" else config.get_text_config().hidden_size
            )
            torch.nn.init.normal_(weight, std=inputs**-0.5)
        elif variant in _VARIANTS:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        weight.data = weight.data.half().float()
    copy.deepcopy(model).half().save_pretrained(path)
    tokenizer = make_tokenizer()
    if family == "gpt_oss":  # older releases of vLLM look it up
        tokenizer.add_tokens(["<|end|>"])
    tokenizer.save_pretrained(path)
    if family == "llama4_text":  # one chunk is the same as none, which older transformers refuse
        model.config.attention_chunk_size = MAX_LENGTH
    return model.eval()
