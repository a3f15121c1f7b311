"""DoRA on routed experts as PEFT saves it, with one module for each expert."""

import copy
import json

import pytest
import tool_adapters as adapters
import torch
from test_peft_options import as_read
from tool_models import assert_same_logits, tiny_model
from toy_adapters import make_adapter

from moelora_plugin.errors import AdapterError

MAGNITUDE = "base_model.model.model.layers.0.mlp.experts.1.up_proj.lora_magnitude_vector"


@pytest.fixture
def base():
    return tiny_model("qwen3_moe")


@pytest.fixture
def expected(base, tmp_path):
    return make_adapter("per_expert_dora", base, tmp_path / "saved")


def edited(tmp_path, change=lambda fields, tensors: None):
    fields, tensors = adapters.load(tmp_path / "saved")
    change(fields, tensors)
    return adapters.save(tmp_path / "in", fields, tensors).parent


def test_it_is_read_inspected_and_converted(moelora, base, expected, tmp_path):
    assert_same_logits(as_read(copy.deepcopy(base), edited(tmp_path)), expected, base)
    model = "--model", tmp_path / "base"
    report = json.loads(moelora("inspect", tmp_path / "in", "--json", *model).out)
    assert report["extras"] == {"DoRA": ["experts.down", "experts.gate", "experts.up"]}
    assert report["variables"] == ["MOELORA_EXPERT_DORA=1"]

    convert = "convert", tmp_path / "in", tmp_path / "out" / "in", *model, "--to"
    assert "--to per-expert" in moelora(*convert, "fused").err
    assert moelora(*convert, "per-expert").status == 0
    assert_same_logits(as_read(copy.deepcopy(base), tmp_path / "out"), expected, base)


def test_gate_and_up_in_one_module(base, tmp_path):
    torch.manual_seed(0)
    expected = copy.deepcopy(base)
    weight = expected.model.layers[0].mlp.experts.gate_up_proj.data[1]
    a, b, magnitude = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2), weight[:, 0] + 1
    weight += b @ a
    weight *= (magnitude / weight.norm(dim=1))[:, None]
    name = MAGNITUDE.replace("up_proj.lora_magnitude_vector", "gate_up_proj.lora")
    tensors = {f"{name}_A.weight": a, f"{name}_B.weight": b, f"{name}_magnitude_vector": magnitude}
    adapters.save(tmp_path / "in", {"r": 2, "lora_alpha": 2, "use_dora": True}, tensors)
    assert_same_logits(as_read(copy.deepcopy(base), tmp_path), expected, base)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _, tensors: tensors.pop(MAGNITUDE), "experts.1.up_proj' has no tensor"),
        (lambda fields, _: fields.update(use_dora=False), "use_dora = false.*has a tensor"),
        (lambda _, tensors: tensors.update({MAGNITUDE: torch.ones(3)}), r"DoRA of shape \(3,\)"),
    ],
)
@pytest.mark.usefixtures("expected")
def test_a_damaged_file_is_refused(base, tmp_path, change, words):
    with pytest.raises(AdapterError, match=words):
        as_read(base, edited(tmp_path, change))
