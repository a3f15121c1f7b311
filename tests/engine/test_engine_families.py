"""Further families. The CPU lacks latent attention and recurrent layers, and goes without."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from hosts import GPU, needs
from merging import Merged
from parity import assert_matches_peft
from safetensors.torch import load_file, save_file

pytestmark = needs("0.35")
LONG_PROMPT = 136


def check_peft_adapters(engine, toy):
    engine.assert_moelora_serves()
    assert_matches_peft(engine, [toy.case(None), toy.case("per_expert"), toy.case("fused")])
    assert_matches_peft(engine, [toy.case("all_linear"), toy.case("fused", LONG_PROMPT)])


@pytest.mark.full_matrix
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        # vLLM runs OLMoE through its transformers backend.
        *((family, "torch") for family in ("olmoe", "deepseek_v3", "qwen3_next", "nemotron_h")),
        ("nemotron_h", "interpret"),
        pytest.param("olmoe", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_peft_adapters(toys, start, family, mode):
    toy = toys(family)
    with start(toy, mode, variables={"VLLM_MLA_DISABLE": "1"}) as engine:
        check_peft_adapters(engine, toy)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_recurrent_layers(toys, start, family):
    toy = toys(f"{family}-whole")
    with start(toy, "gpu", kv_cache_memory_bytes=2**28, gdn_prefill_backend="triton") as engine:
        check_peft_adapters(engine, toy)


@pytest.mark.gpu
def test_latent_attention(toys, start):
    toy = toys("deepseek_v3-whole")
    with start(toy, "gpu", attention_backend="TRITON_MLA") as engine:
        check_peft_adapters(engine, toy)


def as_bailing(toy, folder):
    """transformers has no Bailing, but GLM-4 MoE computes the same under other names."""
    shutil.copytree(toy.path, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "architectures": ["BailingMoeV2ForCausalLM"],
        "num_experts": config["n_routed_experts"],
        "num_shared_experts": config["n_shared_experts"],
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "use_bias": False,
        "use_qkv_bias": False,
        "embedding_dropout": 0,
        "rotary_dim": config["head_dim"] // 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, weight in stored.items():
        if ".q_proj" in name:
            weight = torch.cat([stored[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if ".k_proj" not in name and ".v_proj" not in name:
            for old, new in {
                "self_attn.q_proj": "attention.query_key_value",
                "self_attn.o_proj": "attention.dense",
                "embed_tokens": "word_embeddings",
                "e_score_correction_bias": "expert_bias",
            }.items():
                name = name.replace(old, new)
            weights[name] = weight.clone()
    save_file(weights, folder / "model.safetensors")
    return SimpleNamespace(path=str(folder), family="bailing_moe")


@pytest.mark.full_matrix
@pytest.mark.parametrize("mode", ["torch", GPU])
def test_bailing(toys, start, tmp_path, mode):
    toy, layer = toys("glm4_moe"), "model.layers.0"
    attention = Merged(toy, "peft_per_expert").silence_experts()
    attention.add(f"{layer}.attention.dense", f"{layer}.self_attn.o_proj")
    attention.add_fused_qkv(f"{layer}.attention.query_key_value", f"{layer}.self_attn")
    with start(as_bailing(toy, tmp_path / "bailing"), mode) as engine:
        engine.assert_moelora_serves()
        cases = [toy.case(None), toy.case("per_expert"), toy.case("shared_and_routed", LONG_PROMPT)]
        assert_matches_peft(engine, [*cases, attention.case("bailing_attention")])
