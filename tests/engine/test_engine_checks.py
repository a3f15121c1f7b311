"""The start-up checks, which know no model: what they find, and that the rest is still served."""

from types import SimpleNamespace
from unittest import mock

import faulty_models
import pytest
import worker_probes
from hosts import GPU
from launching import FORKED_RANKS
from merging import Merged
from offline import EngineError
from parity import assert_matches_peft

from moelora_plugin.errors import SetupError

BLOCK = "model.layers.{}.feed_forward"


def only(toy, *modules):
    adapter = Merged(toy, "bridge_0.8", BLOCK).silence_experts()
    for module in modules:
        adapter.add(module, strength=1)
    return adapter


@pytest.mark.parametrize(
    ("mode", "ranks"),
    [
        ("torch", 1),
        pytest.param("torch", 2, marks=pytest.mark.full_matrix),
        pytest.param("gpu", 1, marks=GPU.marks),
    ],
)
def test_rows_follow_a_weight_that_the_host_reorders(toys, start, mode, ranks):
    """Llama 4's experts are also stored transposed, and take the router's weight on their input."""
    toy = toys("llama4_text")
    cases = [only(toy, f"model.layers.0.self_attn.{part}_proj").case(part) for part in "qk"]
    with start(toy, mode, tensor_parallel_size=ranks, variables=FORKED_RANKS) as engine:
        engine.assert_moelora_serves()
        assert_matches_peft(engine, [toy.case(None), *cases])
        assert_matches_peft(engine, [toy.case("fused"), Merged(toy, "bridge_0.8", BLOCK).case()])


class TestAFaultyModel:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, toys, start):
        with start(toys("llama4_text"), "torch", before=faulty_models.break_llama4) as engine:
            yield engine

    @pytest.mark.parametrize(
        ("module", "cause"),
        [
            ("model.layers.0.self_attn.q_proj", "reorders its rows"),
            (faulty_models.UNCALLED, "does not call that layer"),
            (faulty_models.IN_PIECES, "other rows than the batch's"),
            (faulty_models.SCALED_IN_THE_LOAD, "changes its weight"),
            (faulty_models.CHANGED_AFTER_THE_LOAD, "changes its weight"),
        ],
    )
    def test_each_fault_refuses_its_layer(self, toys, engine, tmp_path, module, cause):
        path = only(toys("llama4_text"), module).saved.write(tmp_path)
        with pytest.raises(EngineError, match=f"{module}.*{cause}"):
            engine.add(tmp_path.name, path)

    def test_the_other_layers_are_served(self, toys, engine):
        toy = toys("llama4_text")
        adapter = only(toy, "model.layers.0.feed_forward.shared_expert.up_proj")
        for name in (faulty_models.SCALED_IN_THE_LOAD, faulty_models.CHANGED_AFTER_THE_LOAD):
            adapter.model.get_submodule(name).weight.data *= 2
        case = adapter.case("beside_faults")
        assert_matches_peft(engine, [case])

        # The CPU cannot sleep, so this overwrites what a sleep would discard.
        assert engine.call("on_workers", worker_probes.sleep_and_lose_lora_memory)[0] > 3
        assert_matches_peft(engine, [case])


@pytest.mark.gpu
def test_adapters_survive_a_level_2_sleep(toys, start):
    toy = toys("qwen3_moe")
    cases = [toy.case("all_linear"), toy.case("per_expert"), toy.case(None)]
    with start(toy, "gpu", enable_sleep_mode=True) as engine:
        assert_matches_peft(engine, cases)
        engine.call("with_llm", worker_probes.sleep_at_level_2)
        assert_matches_peft(engine, cases)


@pytest.mark.parametrize("with_adapters", [[], [8], [8, 16]])
def test_each_graph_without_lora_needs_one_with_it(with_adapters):
    from moelora_patches.vllm.worker.checks.graphs import checking_captures

    context, slots = SimpleNamespace(has_graphs_without_adapters=True), SimpleNamespace()

    def capture():
        with (
            mock.patch("torch.cuda.is_current_stream_capturing"),
            checking_captures(context, slots),
        ):
            for slots.adapters, sizes in (((), [8, 16]), ({1}, with_adapters)):
                for size in sizes:
                    context.on_call(size)

    if len(with_adapters) < 2:
        with pytest.raises(SetupError, match=f"no LoRA at {8 + 8 * len(with_adapters)} tokens"):
            capture()
    else:
        capture()
