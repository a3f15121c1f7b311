"""vLLM keeps compiled graphs on disk, and a later start loads them without tracing the layers."""

import pytest
from parity import assert_matches_peft

pytestmark = pytest.mark.gpu
LOADED = "Directly load"
LONG_PROMPT = 136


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
