"""Families with latent attention through real SGLang against PEFT."""

import pytest
from parity import Toy, assert_matches_peft, matches
from sglang_engine import scored_request, start, top_logprobs

ADAPTERS = ("kv_b", "kv_b_and_others", "all_linear", "per_expert", "kv_b_and_router")
IN_TRITON = {"mode": "interpret", "attention_backend": "triton"}
EXPANDING = {"TEST_EXPANDS_CACHE": "1"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"tp_size": 2}),
        ("deepseek_v2", {}),
        ("glm4_moe_lite", {}),
    ],
)
def test_every_path_of_kv_b_proj(tmp_path, family, options):
    toy = Toy(f"{family}-in_triton", tmp_path)
    paths = {name: toy.adapter_path(name) for name in ADAPTERS}
    options = IN_TRITON | options | {"lora_paths": paths, "chunked_prefill_size": 64}
    with start(toy.path, tmp_path, variables=EXPANDING, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (None, *ADAPTERS)])
        # Prompts are cut into chunks, and the second time they come from the cache.
        cases = [toy.case(name, 45) for name in ADAPTERS if "kv_b" in name]
        assert_matches_peft(engine, cases)
        answers = engine.call("generate", **scored_request(cases) | {"logprob_start_len": -1})
        for case, answer in zip(cases, answers, strict=True):
            assert answer["meta_info"]["cached_tokens"] > 32
            assert matches(case, (answer["output_ids"], top_logprobs(answer["meta_info"])))


def test_a_backend_that_expands_cached_tokens_unless_told_not_to(tmp_path):
    toy, options = Toy("deepseek_v3-in_triton", tmp_path), {"attention_backend": "triton"}
    variables = {"TEST_CHOOSES_AS": "trtllm_mla", "TEST_TORCH_ATTENTION": "1"}
    options["variables"] = variables | {"TRITON_INTERPRET": "1"}
    options["lora_paths"] = {"kv_b": toy.adapter_path("kv_b")}
    with pytest.raises(ConnectionError), start(toy.path, tmp_path, **options):
        pass
    assert "Pass --disable-chunked-prefix-cache" in (tmp_path / "engine.log").read_text()
    (folder := tmp_path / "again").mkdir()
    options |= {"disable_chunked_prefix_cache": True, "chunked_prefill_size": 32}
    with start(toy.path, folder, **options) as engine:
        assert_matches_peft(engine, [toy.case("kv_b", 45), toy.case(None), toy.case("kv_b")])
