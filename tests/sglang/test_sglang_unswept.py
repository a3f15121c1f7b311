"""Families outside the sweep, whose experts take adapters only where the start confirms them."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toy_models
from parity import TOLERANCE, Toy, assert_matches_peft
from peft import LoraConfig, get_peft_model
from quantised_toys import quantised_toy
from safetensors.torch import load_file
from sglang_engine import start

UNSWEPT = {"TEST_UNSWEPT": "1"}
ONE = {"max_new_tokens": 1}


@pytest.mark.parametrize(
    ("family", "adapter", "options"),
    [
        ("mixtral", "per_expert", {}),
        ("glm4_moe", "shared_and_routed", {"tp_size": 2, "ep_size": 2}),
        ("granitemoe", "fused", {"tp_size": 2}),
    ],
    ids=["per expert", "with a fused shared expert", "stacked"],
)
def test_confirmed_experts_match_peft(tmp_path, family, adapter, options):
    toy, names = Toy(family, tmp_path), (adapter, "fused_with_attention")
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, variables=UNSWEPT, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])


def test_a_family_that_the_sweep_lacks_matches_peft(tmp_path, monkeypatch):
    own = {"num_experts": 8, "logit_scale": 1.0, "sliding_window": toy_models.MAX_LENGTH}
    monkeypatch.setitem(toy_models._FAMILIES, "cohere2_moe", own)
    toy, names = Toy("cohere2_moe-tied", tmp_path), ("fused", "fused_with_attention")
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, variables=UNSWEPT, tp_size=2) as engine:
        assert "type=Cohere2MoeForCausalLM" in engine.log.read_text()
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])


def test_the_transformers_backend_matches_peft(tmp_path):
    toy, names = Toy("qwen3_moe", tmp_path), ("per_expert", "fused_with_attention")
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, tp_size=2, model_impl="transformers") as one:
        assert "type=TransformersMoEForCausalLM" in one.log.read_text()
        assert_matches_peft(one, [toy.case(name) for name in (*names, None)])


def test_a_loader_that_caches_its_parameters_is_probed(tmp_path):
    """SDAR has Qwen3's weights, but attends both ways, so its reference is the merged model."""
    toy, name = Toy("qwen3_moe", tmp_path), "fused_with_attention"
    sdar = {"json_model_override_args": json.dumps({"architectures": ["SDARMoeForCausalLM"]})}

    def scores(engine, adapter):
        options = {"lora_path": adapter, "return_logprob": True, "logprob_start_len": 0}
        answer = engine.call("generate", input_ids=[*range(1, 17)], sampling_params=ONE, **options)
        return torch.tensor([one for one, *_ in answer["meta_info"]["input_token_logprobs"][1:]])

    with start(toy.path, tmp_path, lora_paths={name: toy.adapter_path(name)}, **sdar) as engine:
        assert "type=SDARMoeForCausalLM" in engine.log.read_text()
        served, base = scores(engine, name), scores(engine, None)
        toy.model(name).merge_and_unload().save_pretrained(merged := tmp_path / "merged")
        assert engine.call("update_weights_from_disk", model_path=str(merged))[0]
        expected = scores(engine, None)
    assert (served - expected).abs().max() < TOLERANCE < (base - expected).abs().max() / 10


def adapter_on(toy, layer, projections=("gate_up_proj", "down_proj")):
    targets = [f"layers.{layer}.mlp.experts.{one}" for one in projections]
    config = LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(toy.model(None)), config).eval()
    name = toy.adopt(f"layer-{layer}", SimpleNamespace(write=model.save_pretrained), model)
    return toy.adapter_path(name)


def send_weights(engine, toy, keep=lambda name: True):
    """In several updates, as trainers do, which part each layer's experts."""
    saved = load_file(Path(toy.path, "model.safetensors"))
    weights = [pair for pair in saved.items() if keep(pair[0])]
    engine.call("begin_weight_update")
    for part in range(3):
        assert engine.call("update_weights_from_tensor", named_tensors=weights[part::3])[0]
    engine.call("end_weight_update")


def test_after_dummy_weights_a_trainers_updates_confirm_each_layer(tmp_path):
    toy = Toy("qwen3_moe", tmp_path)
    names = "per_expert", "fused_with_attention", "embedding_and_head"
    paths = {name: toy.adapter_path(name) for name in names}
    cases, last = [toy.case(name) for name in (*names, None)], "layers.1.mlp.experts.7.down_proj"
    options = {"load_format": "dummy", "tp_size": 2, "ep_size": 2, "lora_paths": paths}
    with start(toy.path, tmp_path, variables=UNSWEPT, **options) as engine:
        assert all(tokens for tokens, _ in engine.generate(cases))
        send_weights(engine, toy, lambda name: last not in name)  # which only one rank lacks
        request = {"input_ids": [1, 2, 3], "sampling_params": ONE, "lora_path": "per_expert"}
        with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.experts.*Send all the base's"):
            engine.call("generate", **request)
        send_weights(engine, toy)
        assert_matches_peft(engine, cases)


@pytest.mark.parametrize("is_dummy", [False, True], ids=["at start", "after dummy weights"])
@pytest.mark.parametrize("is_fp8", [False, True], ids=["16 bits", "FP8"])
def test_experts_that_the_loader_has_changed_are_refused(tmp_path, monkeypatch, is_fp8, is_dummy):
    """Gate and up exchanged, two experts of one rank exchanged, channels reordered, a scale."""
    monkeypatch.setitem(toy_models._COMMON, "num_hidden_layers", 5)
    if is_fp8:
        toy, options = quantised_toy("qwen3_moe", "fp8_block", torch.float16, tmp_path), {}
    else:
        toy, options = Toy("qwen3_moe", tmp_path), {"tp_size": 2, "ep_size": 2}
    options |= {"load_format": "dummy"} if is_dummy else {}
    assert_refuses_changes(toy, tmp_path, UNSWEPT, **options)


def assert_refuses_changes(toy, tmp_path, variables, **options):
    paths, variables = {"last": adapter_on(toy, 4)}, variables | {"TEST_CHANGED_EXPERTS": "1"}
    with start(toy.path, tmp_path, lora_paths=paths, variables=variables, **options) as engine:
        if "load_format" in options:
            from_disk = {"model_path": str(toy.path), "load_format": "auto"}
            assert engine.call("update_weights_from_disk", **from_disk)[0]
        for layer in range(4):
            call = {"lora_name": "bad", "lora_path": adapter_on(toy, layer)}
            is_loaded, cause = engine.call("load_lora_adapter", **call)
            assert not is_loaded and f"{layer}.mlp.experts', but SGLang reorders or" in cause
        cases = [SimpleNamespace(prompt=[*range(1, 9)], adapter=one) for one in ("last", None)]
        adapted, plain = engine.generate(cases)
        assert adapted[1] != plain[1]


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama4_text", {}, "but SGLang reorders or changes"),
        ("afmoe", {}, "which this engine runs without LoRA"),
    ],
    ids=["that SGLang does not load", "with no FusedMoE"],
)
def test_other_experts_are_refused(tmp_path, monkeypatch, family, options, words):
    afmoe = {"num_experts": 8, "moe_intermediate_size": 96, "num_dense_layers": 0}
    monkeypatch.setitem(toy_models._FAMILIES, "afmoe", afmoe | {"n_group": 1, "topk_group": 1})
    toy, lora = Toy(family, tmp_path), {"max_lora_rank": 8, "lora_target_modules": ["all"]}
    with start(toy.path, tmp_path, variables=UNSWEPT, enable_lora=True, **lora | options) as engine:
        call = {"lora_name": "bad", "lora_path": toy.adapter_path("fused")}
        is_loaded, cause = engine.call("load_lora_adapter", **call)
        assert not is_loaded and f".experts', {words}" in cause


def test_ungated_experts_take_adapters_on_dummy_weights(tmp_path):
    """Until an update shows how they are saved, a fused file must name its orientation.

    Only the sweep can score this family, since the CPU has none of Mamba's kernels.
    """
    toy, lora = Toy("nemotron_h", tmp_path), {"max_lora_rank": 8, "lora_target_modules": ["all"]}
    variables = UNSWEPT | {"TEST_LINEAR_ATTENTION": "1", "TEST_TORCH_ATTENTION": "1"}
    options = {"load_format": "dummy", "attention_backend": "triton", "disable_radix_cache": True}
    call = {"lora_name": "fused", "lora_path": toy.adapter_path("fused")}
    with start(
        toy.path, tmp_path, variables=variables, enable_lora=True, **lora | options
    ) as engine:
        is_loaded, cause = engine.call("load_lora_adapter", **call)
        assert not is_loaded and "moelora_orientation" in cause
        from_disk = {"model_path": str(toy.path), "load_format": "auto"}
        assert engine.call("update_weights_from_disk", **from_disk)[0]
        assert engine.call("load_lora_adapter", **call)[0]
