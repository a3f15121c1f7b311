"""What moelora does not serve stops the start, by name and with a remedy."""

import pytest
import worker_probes
from offline import EngineError


def refused(what):
    return pytest.raises(EngineError, match=f"SetupError: moelora does not serve {what}.*MOELORA=0")


def test_batch_invariance(toys, start):
    variables = {"VLLM_BATCH_INVARIANT": "1"}
    with refused("VLLM_BATCH_INVARIANT"), start(toys("qwen3_moe"), "torch", variables=variables):
        pass


def test_an_activation_that_the_kernels_lack():
    from vllm.model_executor.layers.fused_moe import activation as host

    from moelora_patches.vllm.support import describe_activation

    with pytest.raises(RuntimeError, match=r"activation swiglustep.*MOELORA=0"):
        describe_activation(host.MoEActivation.SWIGLUSTEP, host.ApplyMoEActivationConfig())


class TestWhatOnlyGpusStartWith:
    """No CPU engine gets as far as its LoRA layers with these, so they are set on a live one."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, toys, start):
        with start(toys("qwen3_moe"), "torch") as engine:
            yield engine

    @pytest.mark.parametrize(
        ("field", "value", "name"),
        [
            ("dp_size", 2, "data parallelism"),
            ("pcp_size", 2, "prefill context parallelism"),
            ("sp_size", 2, "sequence-parallel MoE"),
            ("enable_eplb", True, "expert load balancing"),
        ],
    )
    def test_parallelism_that_moves_tokens_or_experts(self, engine, field, value, name):
        with refused(f"expert LoRA under {name}"):
            engine.call("on_workers", worker_probes.wrap_again_with_parallelism, field, value)

    def test_int8_activations(self, engine):
        with refused("torch.int8 weights with torch.int8 activations on TritonExperts"):
            engine.call("on_workers", worker_probes.wrap_again_with_int8_experts)

    def test_another_experts_backend(self, engine):
        with refused("the experts backend BatchedTritonExperts"):
            engine.call("on_workers", worker_probes.wrap_again_with_batched_experts)
