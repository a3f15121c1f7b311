"""`moelora inspect`: what it shows, and its verdict."""

import json
import math

import pytest
import tool_adapters as adapters
import torch
from tool_models import EXPERTS, FAMILIES, HIDDEN, LAYERS, WIDTH, save_config, tiny_model

SIZES = [{"experts": EXPERTS, "hidden": HIDDEN, "width": WIDTH}]


@pytest.fixture
def inspect(moelora, tmp_path):
    def run(model, *flags):
        flags += ("--model", save_config(model, tmp_path)) if model else ()
        status, output, _ = moelora("inspect", tmp_path / "in", "--json", *flags)
        report = json.loads(output)
        assert status == (report["will_load"] is False)
        return report

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_and_bytes_with_the_config_and_without(inspect, tmp_path, family):
    model = tiny_model(family)
    adapters.peft_adapter(model, tmp_path / "in")
    saved_bytes = sum(2 * tensor.numel() for tensor in adapters.load(tmp_path / "in")[1].values())
    known, guessed = inspect(model), inspect(None)
    assert (known["will_load"], known["sizes_are_guessed"], known["family"]) == (
        True,
        False,
        family,
    )
    assert (guessed["will_load"], guessed["sizes_are_guessed"]) == (None, True)
    for report in (known, guessed):
        assert report["sizes"] == SIZES
        assert report["gpu_bytes"] == {"experts": saved_bytes, "dense": 0}
    assert guessed["coverage"] == known["coverage"]


def test_shared_factors_count_once(inspect, tmp_path):
    model = tiny_model("qwen3_moe")
    once = 2 * LAYERS * 3 * 2 * (HIDDEN + EXPERTS * WIDTH)
    for folders in (("in", "other"), ("other", "in")):
        adapters.shared_outer_adapter(model, *(tmp_path / name for name in folders))
        assert inspect(None)["gpu_bytes"]["experts"] == once
        assert inspect(model, "--dtype", "float32")["gpu_bytes"]["experts"] == 2 * once


def test_the_map_folds_equal_layers(moelora, tmp_path):
    adapters.uneven_adapter(tiny_model("qwen3_moe"), tmp_path / "in")
    status, text, _ = moelora("inspect", tmp_path / "in")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0
    assert "rank experts.gate experts.up experts.down" in lines
    assert "layers 0-1 1-3 (3/4) 1-2 (3/4) 2-3 (3/4)" in lines
    assert "layers 2 . 1-2 (3/4) ." in lines
    assert "scale 2.333-8 2-6 2-4" in lines
    assert "guessed from the file" in text
    assert lines[-1].startswith("UNKNOWN")


@pytest.mark.parametrize(
    ("rank", "given", "loads", "needed"),
    [
        (16, "", True, ""),  # gate_up has rank 32
        (17, "", False, "--max-lora-rank 32"),
        (17, "--max-lora-rank 32", True, "--max-lora-rank 32"),
        (16, "--max-expert-lora-rank 16", False, "--max-lora-rank 32 --max-expert-lora-rank 32"),
    ],
)
def test_rank_flags(inspect, tmp_path, rank, given, loads, needed):
    model = tiny_model("qwen3_moe")
    settings = {"r": rank, "target_modules": "all-linear", "target_parameters": None}
    adapters.peft_adapter(model, tmp_path / "in", **settings)
    report = inspect(model, *given.split())
    assert report["will_load"] is loads
    assert loads or "Restart with a higher" in report["refusal"]
    assert " ".join(report["flags"]) == f"--enable-lora {needed}".strip()


@pytest.mark.parametrize(
    ("family", "settings", "flag"),
    [
        ("qwen3_vl_moe", {"target_modules": ["qkv"]}, "--enable-tower-connector-lora"),
        ("gpt_oss", {"target_modules": ["embed_tokens"]}, "--enable-lora"),
        ("nemotron_h", {"target_parameters": ["mixer.gate.weight"]}, None),
    ],
)
def test_layers_that_need_a_flag_or_take_no_lora(inspect, tmp_path, family, settings, flag):
    adapted = adapters.peft_adapter(model := tiny_model(family), tmp_path / "in", **settings)
    adapted.save_pretrained(tmp_path / "in", save_embedding_layers=False)
    report = inspect(model)
    assert report["will_load"] is bool(flag)
    assert flag in report["flags"] if flag else "not a layer" in report["refusal"]


def test_only_the_engine_can_compare_a_weight_that_it_cannot_serve(inspect, tmp_path):
    model = tiny_model("qwen3_moe")
    adapters.peft_adapter(model, tmp_path / "in", modules_to_save=["o_proj"])
    report = inspect(model)
    assert report["will_load"] is None
    assert "o_proj.weight' and 2 more equal the base model's" in report["doubts"][0]


@pytest.mark.parametrize("has_model", [True, False])
def test_what_is_trained_beside_the_factors(inspect, tmp_path, has_model):
    model, whole = tiny_model("qwen3_moe"), ["mlp.gate", "lm_head", "q_norm"]
    settings = {"target_modules": ["v_proj"], "target_parameters": None, "use_dora": True}
    settings |= {"modules_to_save": whole, "trainable_token_indices": [3, 1]}
    adapters.peft_adapter(model, tmp_path / "in", **settings)
    report = inspect(model if has_model else None)
    assert report["extras"] == {
        "DoRA": ["v"],
        "a whole weight": ["lm_head", "q_norm", "router"],
        "token rows": ["embed_tokens"],
    }
    assert (report["variables"], report["refusal"]) == (["MOELORA_NORMS=1"], None)
    assert report["gpu_bytes"]["dense"] > model.lm_head.weight.numel() * 2


@pytest.mark.parametrize(("module", "will_load"), [("q_b_proj", True), ("kv_b_proj", None)])
def test_the_layer_that_latent_attention_may_leave_out(inspect, tmp_path, module, will_load):
    model = tiny_model("deepseek_v3")
    adapters.peft_adapter(model, tmp_path / "in", target_modules=[module])
    report = inspect(model)
    assert report["will_load"] is will_load
    assert ("kv_b_proj" in str(report["doubts"])) == (will_load is None)


@pytest.mark.parametrize(
    ("value", "dtype", "refusal"),
    [(math.nan, "auto", "NaN"), (1e6, "float16", "too large"), (1e6, "bfloat16", "")],
)
def test_values_are_checked_even_without_a_model(inspect, tmp_path, value, dtype, refusal):
    fields, tensors = adapters.load(adapters.uneven_adapter(tiny_model("mixtral"), tmp_path / "in"))
    next(iter(tensors.values()))[0, 0] = value
    adapters.save(tmp_path / "in", fields, tensors)
    found = inspect(None, "--dtype", dtype)["refusal"]
    assert refusal in found if refusal else found is None


def test_another_model_is_refused_and_a_quantised_one_is_in_doubt(inspect, tmp_path):
    adapters.peft_adapter(model := tiny_model("qwen3_moe"), tmp_path / "in")
    model.config.quantization_config = {"quant_method": "fp8"}
    assert inspect(model)["will_load"] is None
    model.config.moe_intermediate_size += 8
    assert "does not fit this model" in inspect(model)["refusal"]


def test_the_model_defaults_to_the_one_that_the_adapter_names(inspect, tmp_path):
    adapters.peft_adapter(model := tiny_model("qwen3_moe"), tmp_path / "in")
    fields, tensors = adapters.load(tmp_path / "in")
    for named, will_load in ((str(save_config(model, tmp_path)), True), ("nobody/nothing", None)):
        adapters.save(tmp_path / "in", fields | {"base_model_name_or_path": named}, tensors)
        assert inspect(None)["will_load"] is will_load


def test_a_wrong_guess_is_no_refusal(inspect, tmp_path):
    adapters.peft_adapter(model := tiny_model("qwen3_moe"), tmp_path / "in")
    fields, tensors = adapters.load(tmp_path / "in")
    adapters.save(tmp_path / "in", fields | {"auto_mapping": {"unsloth_fixed": True}}, tensors)
    assert (inspect(None)["will_load"], inspect(model)["will_load"]) == (None, True)


def test_names_from_the_file_stay_text(moelora, tmp_path):
    name = "model.layers.0.\x1b[2J\x9b\nq"
    tensors = {f"{name}.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    adapters.save(tmp_path / "in", {"r": 2, "lora_alpha": 2}, tensors)
    text = moelora("inspect", tmp_path / "in").out
    assert r"\x1b[2J\x9b\nq" in text
    assert text.replace("\n", "").isprintable()
