"""What moelora does not serve stops the start, by name and with a remedy."""

import pytest
import worker_probes
from hosts import needs
from offline import EngineError

from moelora_patches.vllm.versions.release import since


def refused(what):
    return pytest.raises(EngineError, match=f"SetupError: moelora does not serve {what}.*MOELORA=0")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("OwnSchedule", "schedules a request before its adapter is loaded"),
        pytest.param("Unrelated", "is no subclass", marks=pytest.mark.full_matrix),
    ],
)
def test_a_scheduler_that_would_not_wait_for_adapters(toys, start, name, fault):
    starting = start(toys("qwen3_moe"), "torch", scheduler_cls=f"schedulers.{name}")
    with refused(f"with the scheduler {name}: it {fault}"), starting:
        pass


@pytest.mark.skipif(since("0.21"), reason="this vLLM serves it")
def test_expert_parallelism_on_an_older_host(toys, start):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with pytest.raises(EngineError) as error, start(toys("qwen3_moe"), "torch", **options):
        pass
    assert "does not serve expert parallelism" in error.value.log


def test_an_activation_that_the_kernels_lack():
    from moelora_patches.vllm.layers.support import describe_activation

    with pytest.raises(RuntimeError, match=r"activation a_later_one.*MOELORA=0"):
        describe_activation("a_later_one", None)


@needs("0.24")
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
            ("sp_size", 2, "sequence-parallel MoE without"),
            ("enable_eplb", True, "expert LoRA under expert load balancing"),
        ],
    )
    def test_parallelism_that_moves_tokens_or_experts(self, engine, field, value, name):
        with refused(name):
            engine.call("on_workers", worker_probes.wrap_again_with_parallelism, field, value)

    @pytest.mark.parametrize(
        ("part", "field", "name"),
        [
            ("parallel_config", "prefill_context_parallel_size", "prefill context parallelism"),
            ("parallel_config", "ubatch_size", "microbatches"),
            ("cache_config", "kv_sharing_fast_prefill", "--kv-sharing-fast-prefill"),
        ],
    )
    def test_steps_in_which_layers_see_a_part_of_the_batch(self, engine, part, field, name):
        with refused(f"LoRA under {name}"):
            engine.call("on_workers", worker_probes.check_engine_with, part, field, 2)

    def test_data_parallel_tokens_that_come_without_their_slots(self, engine):
        with refused("(expert LoRA over the all-to-all backend|data parallelism on vLLM)"):
            engine.call("on_workers", worker_probes.wrap_again_with_parallelism, "dp_size", 2)

    def test_int8_activations(self, engine):
        with refused("torch.int8 weights with torch.int8 activations on TritonExperts"):
            engine.call("on_workers", worker_probes.wrap_again_with_int8_experts)

    def test_another_experts_backend(self, engine):
        with refused("the experts backend BatchedTritonExperts"):
            engine.call("on_workers", worker_probes.wrap_again_with_batched_experts)
