"""Data-parallel attention through real SGLang against PEFT: two ranks, each with its own batch."""

import dataclasses
import socket
from importlib.metadata import version

import pytest
from parity import Toy, assert_matches_peft, matches
from sglang_engine import scored_request, start, top_logprobs
from test_sglang_parity import SLOTS

from moelora_plugin.compat import is_since

ADAPTERS = ("fused_with_attention", "embedding_and_head")
EXPERT_RANKS = 2 if is_since(version("sglang"), "1.0") else 1  # before, only NCCL returns the rows
LAYOUTS = {
    "gathered head": ("glm4_moe", {"enable_dp_attention_local_control_broadcast": True}),
    "own head, split experts": ("qwen3_moe", {"enable_dp_lm_head": True, "ep_size": EXPERT_RANKS}),
    "latent, own dense layers": ("deepseek_v3-in_triton", {"moe_dense_tp_size": 1}),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def served(request, tmp_path_factory):
    family, options = LAYOUTS[request.param]
    toy = Toy(family, folder := tmp_path_factory.mktemp("engine"))
    own = ("kv_b_and_router", "all_linear") if "deepseek" in family else ("whole_router", "dora")
    names = (*ADAPTERS, *own)
    options = options | {"lora_paths": {name: toy.adapter_path(name) for name in names}}
    options |= {"tp_size": 2, "attn_dp_size": 2, SLOTS: len(names) + 1, "max_lora_rank": 16}
    options |= {
        "attention_backend": "triton",
        "variables": {"TEST_TORCH_ATTENTION": "1", "TRITON_INTERPRET": "1"},
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:  # the ranks' ports follow from it
        options["port"] = listener.getsockname()[1]
    with start(toy.path, folder, "torch", **options) as engine:
        assert "could not check" not in engine.log.read_text()
        yield toy, engine, names


def test_each_rank_has_other_adapters(served):
    toy, engine, names = served
    cases = [toy.case(name, 10 + 9 * (n % 3)) for n, name in enumerate([*names, None])]
    assert_matches_peft(engine, cases)
    assert_matches_peft(engine, cases[::-1])
    assert_matches_peft(engine, [toy.case(None)])


@pytest.mark.parametrize("rank", [0, 1])
def test_the_other_rank_is_idle(served, rank):
    toy, engine, names = served
    cases = [toy.case(name) for name in (names[1], None, names[-1])]
    answers = engine.call("generate", **scored_request(cases), routed_dp_rank=rank)
    for case, answer in zip(cases, answers, strict=True):
        assert answer["meta_info"]["dp_rank"] == rank
        assert matches(case, (answer["output_ids"], top_logprobs(answer["meta_info"])))


def test_norms_are_refused(served):
    toy, engine, _ = served
    call = {"lora_name": "norms", "lora_path": toy.adapter_path("final_norm")}
    assert "runs without LoRA" in engine.call("load_lora_adapter", **call)[1]


def test_every_loaded_adapter_must_fit(served):
    toy, engine, names = served
    for name in ("per_expert", "down_only"):
        case = dataclasses.replace(toy.case(name), adapter="late")
        assert engine.call("load_lora_adapter", lora_name="late", lora_path=case.path)[0]
        is_loaded, cause = engine.call("load_lora_adapter", lora_name="more", lora_path=case.path)
        assert not is_loaded and "all loaded adapters stay in the pool" in cause
        assert_matches_peft(engine, [*map(toy.case, names), case])
        assert engine.call("unload_lora_adapter", lora_name="late")[0]
