"""The GPU kernels under real sharding: two ranks of an engine on one card."""

import pytest
import worker_probes
from hosts import needs
from parity import assert_matches_peft

pytestmark = [pytest.mark.gpu, needs("0.36")]
TWO_RANKS = {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "mp",
    "worker_cls": "one_card.Worker",
    "enforce_eager": True,  # a CUDA graph cannot hold a collective on the CPU
    "variables": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
}
LAYOUTS = {
    "tensor": {},
    "fully_sharded": {"fully_sharded_loras": True},
    "expert": {"enable_expert_parallel": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_match_peft(toys, start, layout):
    toy = toys("qwen3_moe")
    with start(toy, "gpu", **TWO_RANKS, **LAYOUTS[layout]) as engine:
        engine.assert_moelora_serves()
        assert "Triton kernels" in engine.log.read_text()
        first, second = engine.call("on_workers", worker_probes.own_experts)
        assert (first != second) == (layout == "expert")
        mixed = [toy.case(name) for name in (None, "fused_with_attention", "all_linear")]
        assert_matches_peft(engine, [toy.case("per_expert", 136), *mixed])
        assert_matches_peft(engine, [toy.case("per_expert_sparse")])
