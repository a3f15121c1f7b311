"""The other families through real SGLang against PEFT."""

import pytest
from parity import Toy, assert_matches_peft
from sglang_engine import start

COMMON = ("fused_with_attention", "dora_head", "embedding_and_head")
INTERPRETED = {"mode": "interpret"}  # for SGLang's own Triton kernels
WITH_SINKS = INTERPRETED | {"attention_backend": "triton"}


@pytest.mark.parametrize(
    ("family", "adapter", "options"),
    [
        ("mixtral", "whole_router", {}),
        ("olmoe-ungrouped", "whole_router", {}),
        ("granitemoe", "fused", {}),
        ("qwen2_moe", "shared_and_routed", INTERPRETED),
        ("gpt_oss", "whole_router", WITH_SINKS),
        ("gpt_oss", "biases", WITH_SINKS | {"tp_size": 2}),
    ],
)
def test_a_mixed_batch(tmp_path, family, adapter, options):
    toy, names = Toy(family, tmp_path), (*COMMON, adapter)
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])
        assert_matches_peft(engine, [toy.case(None)])


@pytest.mark.parametrize(
    ("family", "others"),
    [("llama-normed", ("embedding_and_head", "whole_norms")), ("phi3-normed", ("final_norm",))],
)
def test_a_model_with_no_experts_needs_no_sweep(tmp_path, family, others):
    toy, names = Toy(family, tmp_path), ("linear_only", *others)
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, tp_size=2) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])


def test_after_dummy_weights_an_update_that_bypasses_the_loader_confirms_nothing(tmp_path):
    toy = Toy("llama", tmp_path)
    paths = {"linear": toy.adapter_path("linear_only")}
    with start(toy.path, tmp_path, lora_paths=paths, load_format="dummy") as engine:
        call = {"lora_path": toy.adapter_path("embedding_and_head")}
        assert engine.call("load_lora_adapter", lora_name="early", **call)[0]
        weights = [("model.norm.weight", toy.model(None).model.norm.weight.data.half())]
        engine.call("begin_weight_update")
        update = {"named_tensors": weights, "load_format": "direct"}
        assert engine.call("update_weights_from_tensor", **update)[0]
        engine.call("end_weight_update")
        is_loaded, cause = engine.call("load_lora_adapter", lora_name="late", **call)
        assert not is_loaded and "cannot tell how SGLang lays out" in cause


def test_a_norm_that_the_loader_has_changed_is_refused_for_that(tmp_path):
    toy, variables = Toy("llama-normed", tmp_path), {"TEST_CHANGED_NORM": "1"}
    paths = {"linear": toy.adapter_path("linear_only")}
    with start(toy.path, tmp_path, lora_paths=paths, variables=variables) as engine:
        call = {"lora_name": "norm", "lora_path": toy.adapter_path("final_norm")}
        is_loaded, cause = engine.call("load_lora_adapter", **call)
        assert not is_loaded and "'model.norm', but SGLang reorders or changes" in cause


def test_experts_of_a_models_own_class_leave_its_other_layers_served(tmp_path):
    toy, variables = Toy("qwen3_moe", tmp_path), {"TEST_OWN_EXPERTS": "1"}
    paths = {"dora_head": toy.adapter_path("dora_head")}
    with start(toy.path, tmp_path, lora_paths=paths, variables=variables) as engine:
        assert_matches_peft(engine, [toy.case("dora_head"), toy.case(None)])
        call = {"lora_name": "experts", "lora_path": toy.adapter_path("fused")}
        is_loaded, cause = engine.call("load_lora_adapter", **call)
        assert not is_loaded and ".experts', which this engine runs without LoRA" in cause
