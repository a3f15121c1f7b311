"""Qwen3.5-MoE, with its tower and its linear attention, through real SGLang against PEFT."""

import pytest
from merging import Merged
from parity import Toy, assert_matches_peft
from sglang_engine import start
from test_sglang_norms import every_norm
from transformers import Qwen2VLImageProcessor, Qwen3VLVideoProcessor

ADAPTERS = ("linear_attention", "fused_with_attention", "embedding_and_head")
IN_PROJ = "model.language_model.layers.0.linear_attn.in_proj_qkv"
RANK = 8  # the engine's limit


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixed_batch(tmp_path, ranks):
    toy = Toy("qwen3_5_moe", tmp_path)
    for processor in (Qwen2VLImageProcessor(), Qwen3VLVideoProcessor()):
        processor.save_pretrained(toy.path)
    # These add 1 to their weights. SGLang fuses the others into attention.
    names = (*ADAPTERS, every_norm(toy, r"language_model\.(norm|.*layernorm)$"))
    options = {"lora_paths": {name: toy.adapter_path(name) for name in names}, "tp_size": ranks}
    options |= {"disable_radix_cache": True, "variables": {"TEST_LINEAR_ATTENTION": "1"}}
    with start(toy.path, tmp_path, "interpret", **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])
        split = Merged(toy, "tinker").silence_experts()
        sizes = {"in_proj_q": 32, "in_proj_k": 32, "in_proj_v": 128}
        case = split.add_in_parts(IN_PROJ, sizes, RANK).case("split")
        assert engine.call("load_lora_adapter", lora_name="split", lora_path=case.path)[0]
        assert_matches_peft(engine, [case])
        call = {"lora_name": "q_norm", "lora_path": toy.adapter_path("whole_norms")}
        cause = engine.call("load_lora_adapter", **call)[1]
        assert "q_norm', but SGLang runs that norm inside" in cause and "on vLLM" in cause
        call = {"lora_name": "tower", "lora_path": toy.adapter_path("tower")}
        assert "runs without LoRA" in engine.call("load_lora_adapter", **call)[1]
