"""What SGLang captures or compiles before it knows any adapter, on the CPU against PEFT."""

import re

import pytest
from cpu_host.faulty_layers import LONG
from parity import Toy, assert_matches_peft
from sglang_engine import start
from test_sglang_checks import FAULTY, adapter_on
from test_sglang_parity import SLOTS

ADAPTERS = {
    "qwen3_moe": ("all_linear", "embedding_and_head", "whole_norms", "per_expert_dora"),
    "deepseek_v3-in_triton": ("kv_b_and_others", "kv_b_and_router", "per_expert", "final_norm"),
}
EVERYTHING = {"MOELORA_NORMS": "1", "MOELORA_EXPERT_DORA": "1", "TEST_TORCH_ATTENTION": "1"}
CHUNK = 32  # the rest of a longer prompt has cached rows
LEAST_OPS = 19  # eight in each layer, the embedding, the last norm and the head
IN_GRAPHS = {
    "mode": "interpret",
    "attention_backend": "triton",
    "cuda_graph_backend_prefill": "breakable",
    "cuda_graph_bs_prefill": [16, 40],
    SLOTS: 3,
}


def paths(toy, names):
    return {name: toy.adapter_path(name) for name in names}


def compiled_steps(engine):
    return re.findall(r"Compiled step: (\d+) graphs so far, (\d+)", engine.log.read_text())


def replays(engine, cases):
    """Serves them, and says of each prefill whether it ran in a graph."""
    seen = len(engine.log.read_text())
    assert_matches_peft(engine, cases)
    found = re.findall(r"Prefill batch.* graph: (\w+)", engine.log.read_text()[seen:])
    return {word == "True" for word in found}


@pytest.mark.parametrize("family", ADAPTERS)
def test_a_prefill_graph_serves_each_batchs_adapters(tmp_path, family):
    toy, names = Toy(family, tmp_path), ADAPTERS[family]
    options = IN_GRAPHS | {"variables": EVERYTHING | {"TEST_PREFILL_GRAPHS": "1"}}
    with start(toy.path, tmp_path, lora_paths=paths(toy, names), **options) as engine:
        # All are padded. The second evicts an adapter, and the last finds stale rows.
        for batch in ((names[0], None, names[1]), names[2:], (None,)):
            assert replays(engine, [toy.case(name) for name in batch]) == {True}


@pytest.mark.parametrize("family", ADAPTERS)
def test_a_full_graph_serves_each_batchs_adapters(tmp_path, family):
    toy, names = Toy(family, tmp_path), ADAPTERS[family]
    options = IN_GRAPHS | {"variables": EVERYTHING | {"TEST_PREFILL_GRAPHS": "full"}}
    options["cuda_graph_backend_prefill"] = "full"
    options["cuda_graph_config"] = {"prefill": {"full_prefill_max_req": 4}}
    with start(toy.path, tmp_path, lora_paths=paths(toy, names), **options) as engine:
        for batch in (names[:2], (names[2], None, names[3]), (None,)):
            assert replays(engine, [toy.case(name) for name in batch]) == {True}


def in_full_graphs(toy, folder, names, **options):
    """As with FlashAttention, batches with cached rows have graphs of their own."""
    variables = EVERYTHING | {"TEST_PREFILL_GRAPHS": "full", "TEST_CHOOSES_AS": "fa3"}
    options |= {"cuda_graph_backend_prefill": "full", "cuda_graph_bs_prefill": [CHUNK]}
    options |= {"cuda_graph_config": {"prefill": {"full_prefill_max_req": 2}}}
    options |= {"chunked_prefill_size": CHUNK, "lora_paths": paths(toy, names)}
    return start(toy.path, folder, variables=variables, **IN_GRAPHS | options)


def test_full_graphs_that_always_absorb_kv_b_proj_serve_it(tmp_path):
    toy, names = Toy("deepseek_v3-in_triton", tmp_path), ("kv_b", "kv_b_and_others")
    with in_full_graphs(toy, tmp_path, names, enable_deterministic_inference=True) as engine:
        assert replays(engine, [toy.case(name) for name in names]) == {True}
        assert replays(engine, [toy.case("kv_b", CHUNK + 20)]) == {True}


def test_other_full_graphs_leave_out_kv_b_proj_on_cached_rows(tmp_path):
    toy, names = Toy("deepseek_v3-in_triton", tmp_path), ("kv_b", "per_expert")
    with in_full_graphs(toy, tmp_path, names) as engine:
        assert "cached-prefix chunks" in engine.log.read_text()
        assert replays(engine, [toy.case("per_expert", CHUNK + 20)]) == {True}
        assert replays(engine, [toy.case("kv_b", CHUNK + 20)]) == {True, False}


def test_each_stage_of_a_pipeline_chooses_its_graph_alone(tmp_path):
    toy = Toy("qwen3_moe", tmp_path)
    names = "fused", "embedding_and_head", adapter_on(toy, 1, "v_proj")
    options = IN_GRAPHS | {"cuda_graph_bs_prefill": [LONG], "lora_paths": paths(toy, names)}
    variables = FAULTY | {"TEST_PREFILL_GRAPHS": "1", "TEST_TORCH_ATTENTION": "1"}
    with start(toy.path, tmp_path, variables=variables, pp_size=2, **options) as engine:
        assert replays(engine, [toy.case(name) for name in (*names[:2], None)]) == {True}
        assert replays(engine, [toy.case(names[2], LONG // 2)]) == {True, False}


def test_a_layer_that_the_graphs_bypass_keeps_its_adapters_out_of_them(tmp_path):
    toy = Toy("qwen3_moe", tmp_path)
    names = "fused", adapter_on(toy, 1, "v_proj")
    options = IN_GRAPHS | {"cuda_graph_bs_prefill": [LONG], "lora_paths": paths(toy, names)}
    variables = FAULTY | {"TEST_PREFILL_GRAPHS": "1", "TEST_TORCH_ATTENTION": "1"}
    with start(toy.path, tmp_path, variables=variables, **options) as engine:
        assert replays(engine, [toy.case(names[0], LONG // 2)]) == {True}
        assert replays(engine, [toy.case(names[1], LONG // 2)]) == {False}
        call = {"lora_name": "norms", "lora_path": toy.adapter_path("final_norm")}
        assert "Set MOELORA_NORMS=1" in engine.call("load_lora_adapter", **call)[1]


@pytest.mark.parametrize("family", ADAPTERS)
def test_compiled_decoding_serves_each_batchs_adapters(tmp_path, family):
    toy, names = Toy(family, tmp_path), ADAPTERS[family]
    variables = EVERYTHING | {"TEST_COMPILES": "1", "TORCHDYNAMO_DISABLE": "0"}
    options = {"enable_torch_compile": True, "attention_backend": "triton"}
    options["variables"] = variables | {"TRITON_INTERPRET": "1"}
    with start(toy.path, tmp_path, lora_paths=paths(toy, names), **options) as engine:
        assert_matches_peft(engine, [toy.case(None)])
        traced = compiled_steps(engine)
        for name in (*names, None):
            assert_matches_peft(engine, [toy.case(name)])
        # A CUDA graph could not trace again.
        assert set(compiled_steps(engine)[len(traced) :]) == {traced[-1]}
        print(f"Graphs, and our ops in a step: {traced[-1]}")
        assert int(traced[-1][1]) >= LEAST_OPS
