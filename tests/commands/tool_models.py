"""Tiny random models of every family in the catalogue. Only their configs go to disk."""

import copy
import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

EXPERTS, HIDDEN, WIDTH, VOCABULARY, LAYERS = 4, 32, 24, 48, 3
TOLERANCE = 1e-4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
_GROUPED = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": WIDTH,
    "n_group": 1,
    "topk_group": 1,
}
_LOCAL = {"num_local_experts": EXPERTS}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    **{f"linear_{size}": 8 for size in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
_LATENT_ATTENTION = {
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "head_dim"), 8),
}
FAMILIES = {
    "qwen3_moe": _QWEN,
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 40},
    "olmoe": {"num_experts": EXPERTS},
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL,
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 40},
    "glm4_moe": _GROUPED | {"first_k_dense_replace": 1},
    "deepseek_v3": _GROUPED | _LATENT_ATTENTION | {"first_k_dense_replace": 1},
    "nemotron_h": _GROUPED
    | {"layers_block_type": ["attention", "moe", "moe"], "moe_shared_expert_intermediate_size": 40},
    "qwen3_5_moe": _QWEN | _LINEAR_ATTENTION | {"shared_expert_intermediate_size": 40},
    "qwen3_vl_moe": _QWEN,
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_WRAPPED = {"qwen3_5_moe": _TOWER, "qwen3_vl_moe": _TOWER | {"deepstack_visual_indexes": []}}


@functools.cache
def _model(family, tied):
    torch.manual_seed(0)
    fields = _COMMON | FAMILIES[family] | {"tie_word_embeddings": tied}
    if family in _WRAPPED:
        config = AutoConfig.for_model(family, text_config=fields, vision_config=_WRAPPED[family])
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    # The default weights are so small that experts would hardly touch the output.
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=HIDDEN**-0.5)
    return model.eval()


def tiny_model(family, tied=False):
    return copy.deepcopy(_model(family, tied))


def save_config(model, folder):
    model.config.save_pretrained(folder / "base")
    return folder / "base"


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(VOCABULARY)[None], use_cache=False).logits


def assert_same_logits(actual, expected, base):
    wanted = logits(expected)
    assert (wanted - logits(base)).abs().max() > 1000 * TOLERANCE
    torch.testing.assert_close(logits(actual), wanted, atol=TOLERANCE, rtol=0)
