"""Qwen3-MoE through real SGLang against float32 transformers and PEFT."""

import copy
import dataclasses
import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from parity import Toy, assert_matches_peft
from safetensors.torch import load_file, save_file
from sglang_engine import start
from toy_adapters import EXTRAS

from moelora_plugin.compat import is_since

SLOTS = "max_device_loras" if is_since(version("sglang"), "1.0") else "max_loras_per_batch"
AT_START = ("per_expert", "fused_with_attention", "all_linear", "down_only")
LAYOUTS = {
    "interpreted": {"mode": "interpret"},
    "tensor": {"tp_size": 2},
    "experts": {"tp_size": 2, "ep_size": 2},
    "pipeline": {"pp_size": 2},
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy("qwen3_moe", tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module", params=LAYOUTS)
def engine(request, toy, tmp_path_factory):
    options = {"lora_paths": {name: toy.adapter_path(name) for name in AT_START}, SLOTS: 3}
    folder = tmp_path_factory.mktemp("engine")
    options["variables"] = {"SGLANG_LOGPROB_CHUNK_SIZE": "16"}  # of a prompt's rows
    with start(toy.path, folder, **options, **LAYOUTS[request.param]) as engine:
        layers = 1 if request.param == "pipeline" else 2
        assert f"replaced the LoRA manager, for {layers} MoE layers" in engine.log.read_text()
        yield engine


def test_the_base_and_adapters_in_different_layouts(toy, engine):
    names = (None, "per_expert", "fused_with_attention")
    assert_matches_peft(engine, [*map(toy.case, names), toy.case("per_expert", 70)])
    # With three slots, these evict an adapter, which then comes back.
    assert_matches_peft(engine, [toy.case("all_linear"), toy.case("down_only")])
    assert_matches_peft(engine, [toy.case(name) for name in names[::-1]])
    assert_matches_peft(engine, [toy.case(None)])


def test_load_and_unload(toy, engine):
    for name, is_pinned in (("fused", True), ("per_expert_sparse", False)):
        case = dataclasses.replace(toy.case(name), adapter="late")
        call = {"lora_name": "late", "lora_path": case.path, "pinned": is_pinned}
        assert engine.call("load_lora_adapter", **call)[0]
        assert_matches_peft(engine, [case, toy.case("per_expert")])
        # Beside a pin, only two of these fit at a time.
        assert_matches_peft(engine, [toy.case(other) for other in AT_START[:3]])
        assert engine.call("unload_lora_adapter", lora_name="late")[0]


def test_what_peft_trains_beside_lora_pairs(toy, engine):
    names = [one for one in EXTRAS if not re.search("kv_b|biases", one)]
    for name in names:
        assert engine.call("load_lora_adapter", lora_name=name, lora_path=toy.adapter_path(name))[0]
    # Only three fit at a time, so these are several mixed batches.
    cases = [
        toy.case(name, 10 + 9 * (n % 3)) for n, name in enumerate([*names, None, "per_expert"])
    ]
    assert_matches_peft(engine, cases)
    assert_matches_peft(engine, [toy.case("whole_head"), toy.case(None), toy.case("rows_and_head")])


def test_dora_on_the_experts(toy, engine):
    names = ("per_expert_dora", "per_expert_sparse_dora")
    for name in names:
        assert engine.call("load_lora_adapter", lora_name=name, lora_path=toy.adapter_path(name))[0]
    assert_matches_peft(engine, [toy.case(name) for name in (*names, "per_expert", None)])
    assert_matches_peft(engine, [toy.case("per_expert")])


def update_weight(engine, key, weight):
    engine.call("begin_weight_update")
    assert engine.call("update_weights_from_tensor", named_tensors=[(key, weight)])[0]
    engine.call("end_weight_update")


def test_dora_follows_an_update_of_the_base_weights(toy, engine):
    key, model = "model.layers.0.self_attn.o_proj.weight", copy.deepcopy(toy.model("dora"))
    weight = model.base_model.model.get_parameter(key.replace(".weight", ".base_layer.weight"))
    original, path = weight.data.clone(), toy.adapter_path("dora")
    assert engine.call("load_lora_adapter", lora_name="synced", lora_path=path)[0]
    try:
        for weight.data in (original, original.roll(1, 0) * 2):
            update_weight(engine, key, weight.data)
            case = dataclasses.replace(toy.case_against(model, "dora"), adapter="synced")
            assert_matches_peft(engine, [case])
    finally:
        update_weight(engine, key, original)


def test_load_from_tensors(toy, engine):
    case = dataclasses.replace(toy.case("gate_up_only"), adapter="in memory")
    tensors = load_file(Path(case.path, "adapter_model.safetensors"))
    config = json.loads(Path(case.path, "adapter_config.json").read_text())
    call = {"lora_name": case.adapter, "tensors": tensors, "config_dict": config}
    assert engine.call("load_lora_adapter_from_tensors", **call)[0]
    assert_matches_peft(engine, [case])


def test_a_bad_adapter_fails_only_its_own_load(toy, engine, tmp_path):
    poisoned = shutil.copytree(toy.adapter_path("fused"), tmp_path / "poisoned")
    tensors = {k: v.clone() for k, v in load_file(poisoned / "adapter_model.safetensors").items()}
    # One value, in the part that only the last of several ranks reads.
    tensors["base_model.model.model.layers.1.mlp.experts.lora_A.weight"][-1, -1] = float("nan")
    save_file(tensors, poisoned / "adapter_model.safetensors")
    for path, words in (
        (poisoned, "NaN"),
        (toy.adapter_path("rank_32"), "--max-lora-rank"),
        (tmp_path / "missing", "missing"),
    ):
        succeeded, message = engine.call("load_lora_adapter", lora_name="bad", lora_path=str(path))
        assert not succeeded and "moelora refuses" in message and words in message
    assert_matches_peft(engine, [toy.case("all_linear"), toy.case(None)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"variables": {"MOELORA_POOL_GB": "lots"}}, "moelora stops the start: MOELORA_POOL_GB"),
        ({"ep_num_redundant_experts": 2}, "does not serve --ep-num-redundant-experts"),
    ],
    ids=["plugin", "flag"],
)
def test_a_start_that_moelora_cannot_serve_stops(toy, tmp_path, options, words):
    adapters = {"fused": toy.adapter_path("fused")}
    with pytest.raises(ConnectionError), start(toy.path, tmp_path, lora_paths=adapters, **options):
        pass
    assert words in (tmp_path / "engine.log").read_text()
