"""Everything that vLLM's LoRA manager offers, through an offline engine."""

import copy
import dataclasses
import shutil

import pytest
import worker_probes
from hosts import needs
from merging import Merged
from offline import EngineError
from parity import assert_matches_peft

from moelora_plugin.demo.reference import score


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


def changed(toy, adapter, part, change):
    """The reference model with `change` applied to each LoRA weight whose name matches `part`."""
    model = copy.deepcopy(toy.model(adapter))
    weights = [w for name, w in model.named_parameters() if "lora_" in name and part in name]
    assert weights
    for weight in weights:
        weight.data = change(weight.data)
    return model


class TestCache:
    """Two slots, and room for three loaded adapters."""

    @pytest.fixture(scope="class")
    @classmethod
    def shared_engine(cls, toy, start):
        with start(toy, "torch", max_loras=2, max_cpu_loras=3) as engine:
            engine.assert_moelora_serves()
            assert not engine.loaded(), "a warm-up adapter stayed behind"
            yield engine

    @pytest.fixture
    def engine(self, shared_engine):
        yield shared_engine
        for name in shared_engine.loaded():
            shared_engine.remove(name)

    def test_add_list_and_remove(self, toy, engine):
        assert engine.add("fused", toy.adapter_path("fused"))
        assert engine.add("per_expert", toy.adapter_path("per_expert"))
        assert engine.loaded() == {"fused", "per_expert"}
        assert engine.remove("fused")
        assert not engine.remove("fused")
        assert engine.loaded() == {"per_expert"}
        assert_matches_peft(engine, [toy.case("per_expert"), toy.case(None)])

    @needs("0.35")
    @pytest.mark.parametrize(
        ("has_lora", "settings", "largest"),
        [
            (True, {}, 8192),
            (False, {}, 16),
            (True, {"max_prefill_cudagraph_capture_tokens": 640}, 640),
            (True, {"cudagraph_capture_sizes": [1, 8]}, 8),
            (True, {"max_decode_cudagraph_capture_requests": 8}, 16),
        ],
    )
    def test_mixed_steps_get_graphs_unless_the_user_chose(
        self, engine, has_lora, settings, largest
    ):
        sizes = engine.call("on_workers", worker_probes.graph_sizes, has_lora, settings)
        assert sizes == [(largest, 8)]

    @needs("0.35")
    @pytest.mark.parametrize(
        ("mode", "requests", "tokens"),
        [("FULL_AND_PIECEWISE", 8, 512), ("FULL_AND_PIECEWISE", 1024, 1024), ("FULL", 8, 8192)],
    )
    def test_attention_has_fixed_splits_only_where_a_graph_holds_it(
        self, engine, mode, requests, tokens
    ):
        found = engine.call("on_workers", worker_probes.fixed_splits_under, mode, requests)
        assert found == [tokens]

    def test_a_reused_slot_keeps_nothing_of_the_adapter_before(self, toy, engine):
        assert_matches_peft(engine, [toy.case("all_linear")])
        engine.remove("all_linear")
        assert_matches_peft(engine, [toy.case("per_expert_sparse")])

    def test_the_least_recently_used_is_evicted(self, toy, engine):
        for name in ("fused", "per_expert", "down_only", "fused", "all_linear"):
            assert_matches_peft(engine, [toy.case(name)])
        assert engine.loaded() == {"down_only", "fused", "all_linear"}

    def test_one_call_may_name_more_adapters_than_fit(self, toy, engine):
        names = ("fused", "per_expert", None, "down_only", "all_linear", "gate_up_only", "fused")
        assert_matches_peft(engine, [toy.case(name) for name in names])
        assert len(engine.loaded()) == 3

    def test_a_pinned_adapter_outlives_eviction(self, toy, engine):
        engine.add("fused", toy.adapter_path("fused"))
        assert engine.pin("fused")
        for name in ("per_expert", "down_only", "all_linear"):
            assert_matches_peft(engine, [toy.case(name)])
        assert engine.loaded() == {"fused", "down_only", "all_linear"}
        assert_matches_peft(engine, [toy.case("fused")])

    def test_pinning_activates_an_adapter_that_lost_its_slot(self, toy, engine):
        for name in ("fused", "per_expert", "down_only"):
            engine.add(name, toy.adapter_path(name))
        assert engine.pin("fused")
        assert_matches_peft(engine, [toy.case("fused"), toy.case("per_expert")])

    def test_only_load_inplace_reads_the_folder_again(self, toy, engine, tmp_path):
        old, new = (
            dataclasses.replace(toy.case(name), adapter="policy", path=str(tmp_path))
            for name in ("fused_with_attention", "per_expert")
        )
        shutil.copytree(toy.adapter_path("fused_with_attention"), tmp_path, dirs_exist_ok=True)
        engine.add("policy", tmp_path)
        shutil.copytree(toy.adapter_path("per_expert"), tmp_path, dirs_exist_ok=True)
        engine.add("policy", tmp_path)
        assert_matches_peft(engine, [old])
        engine.add("policy", tmp_path, load_inplace=True)
        assert_matches_peft(engine, [new])

    @pytest.mark.parametrize("adapter", ["per_expert", "all_linear"])
    @needs("0.35")
    def test_a_request_of_tensors_needs_no_file(self, toy, engine, adapter):
        case = toy.case(adapter)
        request = adapter, engine.number(adapter), case.path
        assert engine.call("on_workers", "add_lora_from_tensors", *request) == [True]
        assert_matches_peft(engine, [dataclasses.replace(case, path="not-on-disk")])

    def test_a_rank_over_the_limit_is_refused_and_evicts_nothing(self, toy, engine):
        kept = {"fused", "per_expert", "down_only"}
        for name in kept:
            engine.add(name, toy.adapter_path(name))
        with pytest.raises(EngineError, match=r"rank 32.*max.lora.rank"):
            engine.add("rank_32", toy.adapter_path("rank_32"))
        assert engine.loaded() == kept
        assert_matches_peft(engine, [toy.case("fused")])


@needs("0.35")
def test_max_expert_lora_rank_is_strict(toy, start):
    with start(toy, "torch", max_lora_rank=32, max_expert_lora_rank=16) as engine:
        engine.assert_moelora_serves()
        # Only its gate_up is over the limit, at the doubled rank that is otherwise allowed.
        with pytest.raises(EngineError, match=r"rank 32.*max.expert.lora.rank"):
            engine.add("all_linear", toy.adapter_path("all_linear"))
        assert_matches_peft(engine, [toy.case("fused"), toy.case("per_expert")])


def test_lora_dtype_is_the_precision_of_the_weights(toy, start):
    rounded = changed(toy, "fused", "experts", lambda weight: weight.bfloat16().float())
    case = toy.case_against(rounded, "fused")
    with start(toy, "torch", dtype="float32", lora_dtype="bfloat16") as engine:
        engine.assert_moelora_serves()
        assert_matches_peft(engine, [case])
        ((tokens, logprobs),) = engine.generate([case])
    unrounded = score(toy.model("fused"), case.prompt + tokens)
    assert 3 * case.reference.distance(logprobs) < unrounded.distance(logprobs)


@pytest.mark.parametrize(
    ("targets", "excluded"), [(["experts"], "self_attn"), (["qkv_proj", "o_proj"], "experts")]
)
@needs("0.19")
def test_weights_outside_the_target_modules_are_refused(toy, start, targets, excluded):
    attention = Merged(toy, "tinker").silence_experts().add("model.layers.0.self_attn.v_proj")
    case = toy.case("fused") if "experts" in targets else attention.case("attention")
    with start(toy, "torch", lora_target_modules=targets) as engine:
        assert bool(engine.moe_layer_classes()) == ("experts" in targets)
        with pytest.raises(EngineError, match=f"{excluded}.*--lora-target-modules"):
            engine.add("both", toy.adapter_path("fused_with_attention"))
        assert_matches_peft(engine, [case])
