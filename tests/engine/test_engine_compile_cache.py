"""vLLM keeps compiled graphs on disk, and a later start loads them without tracing the layers."""

import shutil

import pytest
import trainer_side
from hosts import needs
from launching import FORKED_RANKS
from parity import assert_matches_peft

LOADED = "Directly load"
LONG_PROMPT = 136


@pytest.mark.gpu
def test_a_restart_loads_its_own_graphs_and_never_stocks(toys, start, tmp_path):
    toy, cache = toys("qwen3_moe"), {"VLLM_CACHE_ROOT": str(tmp_path)}
    with start(toy, "gpu", selected=False, variables=cache):
        pass
    cases = [toy.case(None), toy.case("fused_with_attention"), toy.case("all_linear")]
    # The graphs must hold nothing of the pool, so the second start has another.
    for pool_gb, is_cached in (("0.01", False), ("0.02", True)):
        with start(toy, "gpu", variables=cache | {"MOELORA_POOL_GB": pool_gb}) as engine:
            assert (LOADED in engine.log.read_text()) == is_cached
            assert_matches_peft(engine, cases)
            assert_matches_peft(engine, [toy.case("all_linear", LONG_PROMPT), *cases])


@pytest.mark.full_matrix
@needs("0.35")
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("ranks", [1, 2])
def test_vllms_own_compiler_on_the_cpu(toys, start, tmp_path, ranks):
    toy, variables = toys("qwen3_moe-tied"), {"VLLM_CACHE_ROOT": str(tmp_path), **FORKED_RANKS}
    names = None, "fused_with_attention", "dora", "embedding_and_head", "whole_norms", "token_rows"
    options = {"before": trainer_side.allow_compilation, "tensor_parallel_size": ranks}
    for is_cached in (False, True):
        with start(toy, "torch", variables=variables | {"MOELORA_NORMS": "1"}, **options) as engine:
            assert engine.call("compilation")[0] == "VLLM_COMPILE"
            assert (LOADED in engine.log.read_text()) == is_cached
            assert_matches_peft(engine, [toy.case(name) for name in names])
