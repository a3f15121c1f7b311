"""GLM-5's and DeepSeek-V3.2's sparse indexers through real SGLang against PEFT."""

import pytest
import toy_adapters
import toy_models
from parity import Toy, assert_matches_peft
from sglang_engine import start

TOP_K = 6
# With many heads, few tokens have a score of exactly 0, which would tie.
SPARSE = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": TOP_K}
TARGETS = {"index_queries": ["wq_b"], "index_keys": ["wk"], "index_heads": ["weights_proj"]}
VARIABLES = {"TEST_INDEXER": "1", "TEST_TORCH_ATTENTION": "1", "TEST_CHOOSES_AS": "dsa"}
ASKED = {
    "SGLANG_DISABLE_DSA_INDEXER_FUSION": "1",
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
}


@pytest.fixture
def serving(monkeypatch, tmp_path):
    def serve(family, names, variables, **options):
        own = SPARSE | {"indexer_rope_interleave": family == "glm_moe_dsa"}
        monkeypatch.setitem(toy_models._FAMILIES, family, toy_models._FAMILIES["deepseek_v3"] | own)
        for name, targets in TARGETS.items():
            monkeypatch.setitem(toy_adapters.EXTRAS, name, {"target_modules": targets})
        toy = Toy(f"{family}-in_triton", tmp_path)
        options["lora_paths"] = {name: toy.adapter_path(name) for name in names}
        options |= {"dtype": "float32", "attention_backend": "triton", "chunked_prefill_size": 32}
        variables = VARIABLES | variables | {"TRITON_INTERPRET": "1"}
        return toy, start(toy.path, tmp_path, variables=variables, **options)

    return serve


@pytest.mark.parametrize(("family", "ranks"), [("glm_moe_dsa", 1), ("deepseek_v32", 2)])
def test_each_projection_changes_the_tokens_that_attention_sees(serving, family, ranks):
    names = (*TARGETS, "kv_b", "all_linear")
    options = {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": [32]}
    variables = ASKED | {"TEST_PREFILL_GRAPHS": "1"}
    toy, starting = serving(family, names, variables, tp_size=ranks, **options)
    with starting as engine:
        assert "could not check" not in engine.log.read_text()
        assert "because the current LoRA configuration does not" in engine.log.read_text()
        # The host leaves out the queries of a prompt that keeps all its tokens.
        assert_matches_peft(engine, [toy.case("all_linear", TOP_K - 1)])
        assert_matches_peft(engine, [toy.case(name, 20) for name in (*names, None)])


def test_unasked_they_are_refused_with_the_remedy(serving):
    toy, starting = serving("glm_moe_dsa", ["fused"], {})
    with starting as engine:
        assert_matches_peft(engine, [toy.case(name, 20) for name in ("fused", None)])
        for name, variable in zip(("index_keys", "kv_b"), ASKED, strict=True):
            call = {"lora_name": name, "lora_path": toy.adapter_path(name)}
            is_loaded, cause = engine.call("load_lora_adapter", **call)
            assert not is_loaded and f"Set {variable}={ASKED[variable]}" in cause
