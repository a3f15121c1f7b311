"""Speculative decoding and deterministic inference through real SGLang against PEFT."""

import pytest
from drafts import mtp
from parity import Toy, assert_matches_peft, assert_near_peft
from sglang_engine import scored_request, start

ADAPTERS = ("fused_with_attention", "rows_and_head", "embedding_and_head")
# SGLang's torch attention can neither verify drafts nor claim to be deterministic.
IN_TRITON = {"mode": "interpret", "attention_backend": "triton"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy("glm4_moe", tmp_path_factory.mktemp("toy"))


def serving(toy, folder, **options):
    paths = {name: toy.adapter_path(name) for name in ADAPTERS}
    return start(toy.path, folder, lora_paths=paths, **IN_TRITON, **options)


@pytest.mark.parametrize("algorithm", ["NGRAM", "NEXTN"])
def test_speculative_decoding(toy, tmp_path, algorithm):
    options = {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": 3}
    if algorithm == "NEXTN":
        options |= {"speculative_num_steps": 2, "speculative_eagle_topk": 1}
        options["speculative_draft_model_path"] = mtp(toy, tmp_path / "draft")["model"]
    with serving(toy, tmp_path, variables={"TEST_SPECULATES": "1"}, **options) as engine:
        assert_matches_peft(engine, cases := [toy.case(name) for name in (None, *ADAPTERS)])
        (answer,) = engine.call("generate", **scored_request(cases[-1:]))
        assert answer["meta_info"]["spec_verify_ct"] > 0


def test_deterministic_inference(toy, tmp_path):
    with serving(toy, tmp_path, enable_deterministic_inference=True) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (None, *ADAPTERS)])
        assert_matches_peft(engine, [toy.case(None)])


def test_experts_in_8_bits(toy, tmp_path):
    with serving(toy, tmp_path, variables={"MOELORA_EXPERT_BITS": "8"}) as engine:
        assert_near_peft(engine, [toy.case(name) for name in (None, ADAPTERS[0])])
