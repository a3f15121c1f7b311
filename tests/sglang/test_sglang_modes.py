"""Speculative decoding, deterministic inference and other modes of real SGLang against PEFT."""

import pytest
import toy_models
from drafts import mtp
from parity import Toy, assert_matches_peft, assert_near_peft
from sglang_engine import scored_request, start
from transformers import AutoConfig, Qwen2VLImageProcessor, Qwen3VLVideoProcessor

from moelora_plugin.compat import installed_version, is_since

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
        assert_verifies(engine, toy)


def block_draft(toy, folder, algorithm):
    """The options for a random draft model that proposes a block of tokens at once."""
    target = AutoConfig.from_pretrained(toy.path)
    names = "vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = {name: getattr(target, name) for name in (*names, "max_position_embeddings")}
    config = AutoConfig.for_model("qwen3", num_hidden_layers=1, intermediate_size=96, **sizes)
    own = {"target_layer_ids": [0], "mask_token_id": 1}
    config.update({"block_size": 4, "num_target_layers": 2, "dflash_config": own})
    config.architectures = ["DFlashDraftModel" if algorithm == "DFLASH" else "DSparkDraftModel"]
    if algorithm == "DSPARK":
        config.update({"markov_rank": 16, "markov_head_type": "vanilla", "mask_token_id": 1})
    config.save_pretrained(folder)
    return {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": str(folder),
        "speculative_draft_load_format": "dummy",
        "speculative_draft_attention_backend": "triton",
    }


def assert_verifies(engine, toy):
    assert_matches_peft(engine, cases := [toy.case(name) for name in (None, *ADAPTERS)])
    (answer,) = engine.call("generate", **scored_request(cases[-1:]))
    assert answer["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK"])
def test_drafts_of_whole_blocks(tmp_path, algorithm):
    if algorithm == "DFLASH" and not is_since(installed_version("sglang"), "1.0"):
        pytest.skip("SGLang casts its draft's input to bfloat16, and the toys are in float16")
    toy = Toy("qwen3_moe", tmp_path)
    options = block_draft(toy, tmp_path / "draft", algorithm)
    with serving(toy, tmp_path, variables={"TEST_SPECULATES": "1"}, **options) as engine:
        assert_verifies(engine, toy)


def test_deterministic_inference(toy, tmp_path):
    with serving(toy, tmp_path, enable_deterministic_inference=True) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (None, *ADAPTERS)])
        assert_matches_peft(engine, [toy.case(None)])


def test_experts_in_8_bits(toy, tmp_path):
    with serving(toy, tmp_path, variables={"MOELORA_EXPERT_BITS": "8"}) as engine:
        assert_near_peft(engine, [toy.case(name) for name in (None, ADAPTERS[0])])


def test_dense_layers_on_each_ranks_share_of_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(toy_models._VARIANTS, "dense_first", {"first_k_dense_replace": 1})
    toy, names = Toy("glm4_moe-dense_first", tmp_path), (*ADAPTERS, "dora")
    paths = {name: toy.adapter_path(name) for name in names}
    options = {"tp_size": 2, "moe_dense_tp_size": 1, "attention_backend": "triton"}
    options["max_lora_rank"] = 16
    variables = {"TEST_TORCH_ATTENTION": "1", "TRITON_INTERPRET": "1"}
    with start(toy.path, tmp_path, "torch", variables, lora_paths=paths, **options) as engine:
        assert "could not check" not in engine.log.read_text()
        assert_matches_peft(engine, [toy.case(name, 11) for name in (None, *names)])
        assert_matches_peft(engine, [toy.case(names[1], 11)])  # each step is padded
        call = {"lora_name": "dense", "lora_path": toy.adapter_path("all_linear")}
        cause = engine.call("load_lora_adapter", **call)[1]
        assert "layers.0.mlp" in cause and "Drop --moe-dense-tp-size 1" in cause


def test_decode_context_parallelism(tmp_path):
    """Each rank caches every other token, so both hold all heads of keys and values."""
    toy, names = Toy("qwen3_5_moe", tmp_path), ("linear_attention", "fused_with_attention")
    for processor in (Qwen2VLImageProcessor(), Qwen3VLVideoProcessor()):
        processor.save_pretrained(toy.path)
    options = IN_TRITON | {"tp_size": 2, "dcp_size": 2, "disable_radix_cache": True}
    options["lora_paths"] = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, variables={"TEST_LINEAR_ATTENTION": "1"}, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])


def test_a_tied_head_on_the_last_of_two_stages(tmp_path):
    """On a model without experts, since SGLang's Qwen3-MoE ties nothing."""
    toy, names = Toy("qwen3-tied", tmp_path), ("embedding_and_head", "token_rows", "linear_only")
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, pp_size=2) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (None, *names)])


@pytest.mark.parametrize("runner", ["auto", "lora_triton"])
def test_the_flags_of_the_hosts_own_fastest_lora_are_taken(toy, tmp_path, runner):
    paths = {ADAPTERS[0]: toy.adapter_path(ADAPTERS[0])}
    flags = {"lora_backend": "triton_v2", "moe_runner_backend": runner}
    with start(toy.path, tmp_path, lora_paths=paths, **flags) as engine:
        assert_matches_peft(engine, [toy.case(ADAPTERS[0]), toy.case(None)])
