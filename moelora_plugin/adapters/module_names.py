"""One spelling for the names that trainers, transformers versions and engines give one module."""

import re

# Around the language model: none (pooling models), multimodal wrappers, Nemotron-H's backbone.
_TRUNK = re.compile(
    r"(?:(?:model|language_model|llm|backbone)\.)*"
    r"(?=layers\.[0-9]+(?:\.|$)|"
    r"(?:embed_tokens|(?:word_)?embeddings?|lm_head|unembed_tokens|norm|norm_f)$)"
)
_LAYER = r"^(layers\.[0-9]+)"
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^unembed_tokens$", "lm_head"),
        (r"^(?:word_)?embeddings?$", "embed_tokens"),
        (rf"{_LAYER}\.(?:block_sparse_moe|feed_forward|ffn|moe)(?=\.|$)", r"\1.mlp"),
        (rf"{_LAYER}$", r"\1.mlp"),  # experts that hang on the layer itself
        (rf"{_LAYER}\.attn\.", r"\1.self_attn."),
        (rf"{_LAYER}\.(?=(?:qkv|[qkvo])_proj$)", r"\1.self_attn."),  # Qwen3.5 in SGLang
        (r"\.mlp\.router(?:\.layer)?$", ".mlp.gate"),
        (r"\.shared_expert\.", ".shared_experts."),
        (r"\.mlp\.shared_mlp\.", ".mlp.shared_experts."),  # HY-V3, in vLLM and its checkpoint
        (r"\.self_attn\.(?:linear_gate|output_gate_proj)$", ".self_attn.gate_proj"),
        (r"\.self_attn\.q_gate_proj$", ".self_attn.q_proj"),  # MiniCPM5
        (r"\.self_attn\.forget_gate\.", ".self_attn."),  # GLM-5-Next
        (r"\.w([qkvro])_(?:du|dv|ud)$", r".\1_proj"),  # Inkling
        # DeepSeek-V4, where vLLM keeps the checkpoint's names.
        (r"\.compressor\.indexer\.(?:scorer\.)?(?=weights_proj|q_b_proj)", ".indexer."),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"\.w(q_a|q_b|o_a|o_b|kv|gate)$", r".\1_proj"),
        (r"\.shared_experts\.w1$", ".shared_experts.gate_proj"),
        (r"\.shared_experts\.w2$", ".shared_experts.down_proj"),
        (r"\.shared_experts\.w3$", ".shared_experts.up_proj"),
    )
]


def dotted_suffixes(name: str) -> list[str]:
    """From the whole name down to its last part. PEFT and Unsloth match keys against these."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def without_trunk(name: str) -> str:
    return name[trunk.end() :] if (trunk := _TRUNK.match(name)) else name


def is_draft_layer(name: str) -> bool:
    """Multi-token prediction only proposes tokens, so its weights cannot change an answer."""
    return name.removeprefix("model.").startswith("mtp.")


def standard_name(name: str) -> str | None:
    """Of a module or MoE block in the language model; None for anything else, such as a tower."""
    if not _TRUNK.match(name):
        return None
    name = without_trunk(name)
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def by_standard_name(names: list[str]) -> dict[str, str]:
    """A model's own names, by their standard ones. Those that would be confused are left out."""
    holders: dict[str | None, list[str]] = {}
    for name in dict.fromkeys(names):
        holders.setdefault(standard_name(name), []).append(name)
    return {key: names[0] for key, names in holders.items() if key and len(names) == 1}
