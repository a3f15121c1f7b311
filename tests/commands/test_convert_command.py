"""`moelora convert`: what it writes means what it read."""

import json

import pytest
import tool_adapters as adapters
import torch
from safetensors import safe_open
from tool_models import FAMILIES, HIDDEN, assert_same_logits, save_config, tiny_model
from transformers import AutoModelForSequenceClassification

LAYOUTS = ("per-expert", "fused")
READERS = {"per-expert": adapters.merged_by_hand, "fused": adapters.load_with_peft}


@pytest.fixture
def convert(moelora, tmp_path):
    """Converts tmp_path/in, and checks that our own loader takes the result with no guess."""

    def run(model, layout):
        base, output = save_config(model, tmp_path), tmp_path / layout
        outcome = moelora("convert", tmp_path / "in", output, "--to", layout, "--model", base)
        assert outcome.status == 0, outcome.err
        report = json.loads(moelora("inspect", output, "--model", base, "--json").out)
        assert report["layouts"]
        assert all(name.startswith(layout.replace("-", " ")) for name in report["layouts"])
        assert not [warning for warning in report["warnings"] if "whole weight" not in warning]
        return output

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_a_peft_adapter_on_everything_keeps_its_logits(convert, tmp_path, family):
    model = tiny_model(family)
    expected = adapters.everything_adapter(model, tmp_path / "in")
    for layout in LAYOUTS:
        assert_same_logits(READERS[layout](model, convert(model, layout)), expected, model)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_uneven_ranks_scales_and_absent_experts(convert, tmp_path, family):
    model = tiny_model(family)
    source = adapters.uneven_adapter(model, tmp_path / "in", torch.bfloat16)
    expected = adapters.merged_by_hand(model, source)
    for layout in LAYOUTS:
        assert_same_logits(READERS[layout](model, convert(model, layout)), expected, model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shared_outer_factors(convert, tmp_path, layout):
    model = tiny_model("qwen3_moe")
    adapters.shared_outer_adapter(model, tmp_path / "in", tmp_path / "twin")
    expected = adapters.merged_by_hand(model, tmp_path / "twin")
    assert_same_logits(READERS[layout](model, convert(model, layout)), expected, model)


@pytest.mark.parametrize("parameter", ["gate_up_proj", "down_proj"])
def test_one_parameter_and_the_embeddings(convert, tmp_path, parameter):
    model = tiny_model("mixtral")
    settings = {"target_parameters": [f"experts.{parameter}"], "target_modules": ["embed_tokens"]}
    expected = adapters.peft_adapter(model, tmp_path / "in", **settings)
    for layout in LAYOUTS:
        output = convert(model, layout)
        assert_same_logits(READERS[layout](model, output), expected, model)
        assert f"{adapters.PREFIX}model.embed_tokens.base_layer.weight" in adapters.load(output)[1]


def test_grouped_b_becomes_the_file_that_peft_wrote(convert, tmp_path):
    model = tiny_model("qwen3_moe")
    adapters.peft_adapter(
        model, tmp_path / "in", target_modules="all-linear", target_parameters=None
    )
    _, original = adapters.load(tmp_path / "in")
    adapters.regroup(tmp_path / "in")
    fields, tensors = adapters.load(output := convert(model, "fused"))
    torch.testing.assert_close(tensors, original, atol=0, rtol=0)
    assert "lora_B_layout" not in fields
    with safe_open(output / adapters.WEIGHTS, "pt") as file:
        assert file.metadata()["moelora_format"] == "1"


def test_per_expert_output_is_exact_and_complete_as_stock_vllm_needs(convert, tmp_path):
    model = tiny_model("mixtral")
    _, source = adapters.load(adapters.uneven_adapter(model, tmp_path / "in", torch.bfloat16))
    _, tensors = adapters.load(convert(model, "per-expert"))
    assert set(tensors) == {
        f"{adapters.PREFIX}model.layers.{layer}.block_sparse_moe.experts.{expert}.w{w}.lora_{side}.weight"
        for layer in range(3)
        for expert in range(4)
        for w in "123"
        for side in "AB"
    }
    before = source[f"{adapters.PREFIX}model.layers.0.mlp.experts.1.up_proj.lora_B.weight"]
    after = tensors[f"{adapters.PREFIX}model.layers.0.block_sparse_moe.experts.1.w3.lora_B.weight"]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_classifier_head_is_carried_over(convert, tmp_path):
    model = AutoModelForSequenceClassification.from_config(tiny_model("qwen3_moe").config).eval()
    model.config.architectures = [type(model).__name__]
    adapters.peft_adapter(model, tmp_path / "in", task_type="SEQ_CLS")
    fields, tensors = adapters.load(tmp_path / "in")
    tensors[f"{adapters.PREFIX}score.weight"] = torch.randn(2, HIDDEN)
    expected = adapters.load_with_peft(model, adapters.save(tmp_path / "in", fields, tensors))
    assert_same_logits(adapters.load_with_peft(model, convert(model, "fused")), expected, model)
