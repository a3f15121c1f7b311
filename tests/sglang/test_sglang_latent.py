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
