"""Outside the sweep: checkpoints with one tensor for all experts, through SGLang's own loaders."""

import json
from pathlib import Path

import pytest
import torch
import toy_models
from packed_toys import _SCHEMES
from parity import Toy, assert_matches_peft
from quantised_toys import _fp8_blocks, assert_typically_near
from safetensors.torch import save_file
from sglang_engine import start
from test_sglang_quantised import IN_TORCH, ON_TRITON, since_1_0
from test_sglang_unswept import UNSWEPT, adapter_on, assert_refuses_changes
from transformers import (
    Qwen2VLImageProcessor,
    Qwen3VLVideoProcessor,
)

from moelora_plugin.adapters.config.fields import ORIENTATION_FIELD

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
SCHEMES = _SCHEMES | {"fp8_block": (_fp8_blocks, FP8)}
VARIABLES = UNSWEPT | IN_TORCH | {"TEST_LINEAR_ATTENTION": "1"}
OPTIONS = {"attention_backend": "triton", "disable_radix_cache": True}


def stacked_toy(family, scheme, folder):
    """Only its experts are quantised. Its reference holds their exact values."""
    toy, saved, plain = Toy(family, folder), {}, []
    for name, weight in toy.model(None).state_dict().items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            # The stand-in for SGLang's FP8 experts has no biases.
            saved[name] = weight.zero_() if scheme and name.endswith("_proj_bias") else weight
            is_linear = weight.ndim == 2 and name.endswith(".weight") and "embed" not in name
            plain += [name.removesuffix(".weight")] * is_linear
            continue
        stack, parts = weight.mT if family == "gpt_oss" else weight, []
        for matrix in stack:
            exact, tensors = SCHEMES[scheme][0](matrix) if scheme else (matrix, None)
            matrix.copy_(exact)
            parts.append(tensors(slice(0, len(matrix))) if scheme else {"weight": matrix})
        for leaf in parts[0].keys() - {"weight_shape"}:
            own = torch.stack([one[leaf] for one in parts])
            saved[name + leaf.removeprefix("weight")] = own if family == "qwen3_5_moe" else own.mT
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in saved.items()}
    save_file(copies, Path(toy.path, "model.safetensors"), metadata={"format": "pt"})
    if scheme:
        described = SCHEMES[scheme][1] | {"ignore": plain, "modules_to_not_convert": plain}
        config = Path(toy.path, "config.json")
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"quantization_config": described})
        )
    if family != "gpt_oss":
        for processor in (Qwen2VLImageProcessor(), Qwen3VLVideoProcessor()):
            processor.save_pretrained(toy.path)
    return toy


CASES = pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("qwen3_5_moe", "fp8_block", {"tp_size": 2, "ep_size": 2}),
        since_1_0("qwen3_5_moe", "compressed_int4", {"moe_runner_backend": "triton"}),
        ("qwen3_vl_moe", "fp8_block", {}),
        ("gpt_oss", "fp8_block", {}),
    ],
    ids=["FP8", "INT4", "inputs first", "through weight_loader_fused"],
)


def variables_for(scheme):
    return VARIABLES | (ON_TRITON if scheme == "compressed_int4" else {})


@CASES
def test_quantised_stacks_match_peft(tmp_path, family, scheme, options):
    toy = stacked_toy(family, scheme, tmp_path)
    options = OPTIONS | options | {"lora_paths": {"fused": toy.adapter_path("fused")}}
    with start(toy.path, tmp_path, variables=variables_for(scheme), **options) as engine:
        assert_typically_near(engine, toy, [toy.case("fused"), toy.case(None)], 0.08)


@CASES
def test_stacks_that_the_loader_has_changed_are_refused(
    tmp_path, monkeypatch, family, scheme, options
):
    monkeypatch.setitem(toy_models._COMMON, "num_hidden_layers", 5)
    if family == "qwen3_5_moe":
        kinds = ["linear_attention", "full_attention"] * 3
        monkeypatch.setitem(toy_models._FAMILIES[family], "layer_types", kinds[:5])
    toy = stacked_toy(family, scheme, tmp_path)
    assert_refuses_changes(toy, tmp_path, variables_for(scheme), **OPTIONS | options)


@pytest.mark.parametrize(("family", "width"), [("qwen3_vl_moe", 64), ("gpt_oss", 128)])
def test_square_matrices_saved_inputs_first_match_peft(tmp_path, monkeypatch, family, width):
    field = "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size"
    monkeypatch.setitem(toy_models._FAMILIES[family], field, width)
    toy = stacked_toy(family, None, tmp_path)
    options = OPTIONS | {"lora_paths": {"fused": toy.adapter_path("fused")}, "tp_size": 2}
    with start(toy.path, tmp_path, variables=VARIABLES, **options) as engine:
        assert_matches_peft(engine, [toy.case("fused"), toy.case(None)])


def test_a_square_matrix_alone_needs_its_orientation_in_an_unknown_family(tmp_path, monkeypatch):
    """Its factors fit either way round, and PEFT's version settles that only for outputs first."""
    monkeypatch.setitem(toy_models._FAMILIES["qwen3_vl_moe"], "moe_intermediate_size", 64)
    toy = stacked_toy("qwen3_vl_moe", None, tmp_path)
    lone = adapter_on(toy, 0, ["gate_up_proj"])
    options = OPTIONS | {"lora_paths": {"fused": toy.adapter_path("fused")}}
    variables = VARIABLES | {"TEST_UNSWEPT": "unknown"}
    with start(toy.path, tmp_path, variables=variables, **options) as engine:
        call = {"lora_name": "layer-0", "lora_path": lone}
        is_loaded, cause = engine.call("load_lora_adapter", **call)
        assert not is_loaded and "either way round" in cause
        config = Path(lone, "adapter_config.json")
        declared = {ORIENTATION_FIELD: "straight"}
        config.write_text(json.dumps(json.loads(config.read_text()) | declared))
        assert engine.call("load_lora_adapter", **call)[0]
        assert_matches_peft(engine, [toy.case(name) for name in ("fused", "layer-0", None)])
