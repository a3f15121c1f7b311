"""LLaDA2 with adapters, against the same engine with each adapter merged into the weights."""

import json
import operator
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang_engine import start
from test_sglang_parity import SLOTS
from trainers import Base, trained_by

MASK, VOCABULARY = 156895, 157184  # SGLang fixes the first
HIDDEN, WIDTH, EXPERTS, HEAD, BLOCK = 64, 48, 8, 16, 4
CONFIG = {
    "architectures": ["LLaDA2MoeModelLM"],
    "model_type": "llada2_moe",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 80,
    "moe_intermediate_size": WIDTH,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "num_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "score_function": "sigmoid",
    "routed_scaling_factor": 2.5,
    "router_dtype": "fp32",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 192,
    "embedding_dropout": 0.0,
    **dict.fromkeys(("norm_topk_prob", "moe_router_enable_expert_bias", "use_qk_norm"), True),
    **dict.fromkeys(("use_bias", "use_qkv_bias", "tie_word_embeddings"), False),
}
CONFIG_CLASS = """from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "llada2_moe"
"""
ROUTINGS = {"grouped": {}, "block": {"expert_capacity": 4, "block_size": BLOCK}}
PROMPTS = [[11, 7, 300, 42, 9], [5, 77, 1000], [8, 9, 10, 11, 12, 13, 14, 15, 16]]
NEW_TOKENS = 3 * BLOCK


def random_weights():
    sizes, widths = {"model.word_embeddings": (VOCABULARY, HIDDEN)}, {"layers.0.mlp": 80}
    sizes |= {"lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    for layer in range(3):
        own = {"attention.query_key_value": (8 * HEAD, HIDDEN), "attention.dense": (HIDDEN, 64)}
        own |= {f"attention.{part}_layernorm": (HEAD,) for part in ("query", "key")}
        own |= {f"{part}_layernorm": (HIDDEN,) for part in ("input", "post_attention")}
        if layer:
            own["mlp.gate"] = EXPERTS, HIDDEN
            names = ["shared_experts", *(f"experts.{expert}" for expert in range(EXPERTS))]
            widths |= {f"layers.{layer}.mlp.{name}": WIDTH for name in names}
        sizes |= {f"model.layers.{layer}.{name}": size for name, size in own.items()}
    for name, width in widths.items():
        sizes |= {f"model.{name}.{part}_proj": (width, HIDDEN) for part in ("gate", "up")}
        sizes[f"model.{name}.down_proj"] = HIDDEN, width
    torch.manual_seed(0)
    weights = {
        f"{name}.weight": torch.randn(size) / size[1] ** 0.5 if size[1:] else torch.ones(size)
        for name, size in sizes.items()
    }
    weights["lm_head.weight"][MASK] = 0
    biases = {f"model.layers.{n}.mlp.gate.expert_bias": torch.randn(EXPERTS) / 20 for n in (1, 2)}
    return weights | biases


def adapt(weights, trainer, linear_layers, folder):
    """Saves an adapter on the routed experts and these layers. Returns the merged weights."""
    base = Base(EXPERTS, HIDDEN, WIDTH, CONFIG["model_type"], layers=2)
    (trained, saved), merged = trained_by(trainer, base, seed=len(trainer)), dict(weights)
    saved.rename(r"layers\.1\.", "layers.2.").rename(r"layers\.0\.", "layers.1.")
    for (layer, expert, part), delta in trained.deltas().items():
        name = f"model.layers.{layer + 1}.mlp.experts.{expert}.{part}_proj.weight"
        merged[name] = weights[name] + delta.float()
    scale = trained.alpha / trained.rank ** (0.5 if trained.rslora else 1)
    for name in (f"model.layers.{layer}" for layer in linear_layers):
        outputs, inputs = weights[f"{name}.weight"].shape
        a, b = (
            torch.randn(trained.rank, inputs) / inputs**0.5,
            torch.randn(outputs, trained.rank) / 3,
        )
        saved.add(name, a, b / scale)
        merged[f"{name}.weight"] = weights[f"{name}.weight"] + b @ a
    saved.write(folder)
    return merged


def model_with_adapters(tmp_path, routing):
    """Its folder, each adapter's merged weights, and the engine's options."""
    model, weights = tmp_path / "base", random_weights()
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG | ROUTINGS[routing]))
    (model / "configuration.py").write_text(CONFIG_CLASS)
    (model / "decoding.yaml").write_text(f"block_size: {BLOCK}\nthreshold: 0.95\n")
    save_file(weights, model / "model.safetensors")
    first = ["0.attention.query_key_value", "0.mlp.up_proj", "1.mlp.shared_experts.down_proj"]
    second = ["2.attention.dense", "0.mlp.down_proj", "2.mlp.shared_experts.gate_proj"]
    merged = {
        "a": adapt(weights, "peft_per_expert", first, tmp_path / "a"),
        "b": adapt(weights, "tinker", second, tmp_path / "b"),
        "c": adapt(weights, "bridge_stacked", [], tmp_path / "c"),
    }
    options = {
        "trust_remote_code": True,
        "dllm_algorithm": "LowConfidence",
        "dllm_algorithm_config": str(model / "decoding.yaml"),
        "lora_paths": {name: str(tmp_path / name) for name in merged},
    }
    return model, merged, options


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_batch_gives_the_tokens_of_the_merged_models(tmp_path, routing):
    model, merged, options = model_with_adapters(tmp_path, routing)
    files = (load_file(tmp_path / name / "adapter_model.safetensors") for name in "ab")
    room_for_two = sum(4 * tensor.numel() for file in files for tensor in file.values())
    variables = {"MOELORA_POOL_GB": repr(room_for_two / 2**30)}
    options |= {
        "dtype": "float32",  # so that rounding breaks no tie between two tokens
        "variables": variables | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        SLOTS: 3,
    }
    with start(model, tmp_path, **options) as engine:

        def generate(adapters):
            answers = engine.call(
                "generate",
                input_ids=PROMPTS[: len(adapters)],
                lora_path=adapters,
                sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS},
            )
            return [answer["output_ids"] for answer in answers]

        assert "not supported by diffusion" not in engine.log.read_text()
        served = generate(["a", "b", None])
        crowded = generate(["a", "b", "c"])  # the last must wait for the others to end
        base = generate([None] * 3)
        expected = {}
        for name, own in merged.items():
            folder = shutil.copytree(model, tmp_path / f"merged-{name}")
            save_file(own, folder / "model.safetensors")
            assert engine.call("update_weights_from_disk", model_path=str(folder))[0]
            expected[name] = generate([None] * 3)
    assert {len(tokens) for tokens in served} == {NEW_TOKENS}
    assert served == [expected["a"][0], expected["b"][1], base[2]]
    assert crowded == [expected[name][place] for place, name in enumerate("abc")]
    assert all(map(operator.ne, crowded, base))
