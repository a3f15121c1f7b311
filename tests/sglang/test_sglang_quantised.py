"""Quantised checkpoints through real SGLang, against PEFT on their exact values."""

import json

import pytest
import torch
from packed_toys import packed_toy
from parity import assert_matches_peft
from quantised_toys import assert_typically_near, quantised_toy
from sglang_engine import start

from moelora_plugin.compat import installed_version, is_since

ADAPTERS = ("per_expert", "fused_with_attention", "dora")
UNFUSED = {"disable_shared_experts_fusion": True}  # the toy's shared expert is not quantised
LONG_PROMPT = 136  # sorts the pairs
IN_TORCH = {"TEST_TORCH_ATTENTION": "1", "TRITON_INTERPRET": "1"}
ON_MARLIN, ON_TRITON = {"TEST_PACKED": "marlin"}, {"TEST_PACKED": "triton", "TRITON_INTERPRET": "1"}
IS_OLD = not is_since(installed_version("sglang"), "1.0")
NEEDS_1_0 = pytest.mark.skipif(IS_OLD, reason="SGLang 0.5 cannot load this toy on the CPU")


def since_1_0(*values):
    return pytest.param(*values, marks=NEEDS_1_0)


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("qwen3_moe", "fp8", {}),
        ("qwen3_moe", "fp8_block", {"mode": "interpret"}),
        ("glm4_moe", "fp8_block", {"tp_size": 2, "ep_size": 2}),
    ],
)
def test_fp8(tmp_path, family, scheme, options):
    toy = quantised_toy(family, scheme, torch.float16, tmp_path)
    paths = {name: toy.adapter_path(name) for name in ADAPTERS}
    with start(toy.path, tmp_path, lora_paths=paths, **options) as engine:
        assert_typically_near(engine, toy, [toy.case(name) for name in (None, *ADAPTERS)], 0.08)
        assert_typically_near(engine, toy, [toy.case(None)], 0.02)


def serving(toy, folder, names=ADAPTERS[:2], start=start, **options):
    return start(toy.path, folder, lora_paths={n: toy.adapter_path(n) for n in names}, **options)


def assert_serves(engine, toy, names=ADAPTERS[:2], tolerance=None):
    """With a tolerance where rounding sends a few tokens to another expert."""
    assert "could not check" not in engine.log.read_text()
    cases = [toy.case(name) for name in (None, *names)]
    for batch in (cases, [toy.case(names[0], LONG_PROMPT), *cases[:1]], cases[-1:], cases[:1]):
        if tolerance:
            assert_typically_near(engine, toy, batch, tolerance)
        else:
            assert_matches_peft(engine, batch)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("awq", {"quantization": "moe_wna16"}),
        ("compressed_int4", {"moe_runner_backend": "triton", "tp_size": 2, "ep_size": 2}),
    ],
)
def test_int4_on_triton(tmp_path, scheme, options):
    toy = packed_toy("qwen3_moe", scheme, tmp_path, with_linears=scheme == "awq")
    names = (*ADAPTERS[:2], "dora")
    with serving(toy, tmp_path, names, variables=ON_TRITON, **options) as engine:
        assert_serves(engine, toy, names)
        call = {"lora_name": "bad", "lora_path": toy.adapter_path("per_expert_dora")}
        assert "only SGLang's kernels can read" in engine.call("load_lora_adapter", **call)[1]


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        since_1_0("qwen3_moe", "awq", {"tp_size": 2}),
        since_1_0("qwen3_moe", "gptq", {}),
        since_1_0("glm4_moe", "compressed_int4", {"tp_size": 2, "ep_size": 2} | UNFUSED),
        ("qwen3_moe", "compressed_int4", {}),
        ("qwen3_moe", "nvfp4", {"moe_runner_backend": "marlin"}),
        since_1_0(
            "qwen3_moe", "mixed", {"lora_backend": "triton_v2", "moe_runner_backend": "lora_marlin"}
        ),
    ],
)
def test_4_bits_on_marlin(tmp_path, family, scheme, options):
    toy = packed_toy(f"{family}-in_blocks", scheme, tmp_path)
    with serving(toy, tmp_path, variables=ON_MARLIN, **options) as engine:
        assert_serves(engine, toy)


@NEEDS_1_0
def test_minimax_m3s_format(tmp_path):
    """That family is outside the sweep. Its format asks for a cache in FP8, which the CPU lacks."""
    toy = packed_toy("qwen3_moe-in_blocks", "minimax_m3_nvfp4", tmp_path)
    options = {"moe_runner_backend": "marlin", "kv_cache_dtype": "bf16", "dtype": "bfloat16"}
    with serving(toy, tmp_path, variables=ON_MARLIN | {"TEST_UNSWEPT": "1"}, **options) as engine:
        assert_serves(engine, toy, tolerance=0.06)


@pytest.mark.parametrize(
    "scheme", ["compressed_fp8", "static_fp8", "w8a8_int8", since_1_0("blockwise_int8")]
)
def test_8_bits(tmp_path, scheme):
    toy = packed_toy("qwen3_moe", scheme, tmp_path)
    if scheme == "compressed_fp8" and IS_OLD:
        with pytest.raises(ConnectionError), serving(toy, tmp_path, variables=ON_TRITON):
            pass
        assert "Upgrade SGLang to 1.0" in (tmp_path / "engine.log").read_text()
        return
    with serving(toy, tmp_path, variables=ON_TRITON) as engine:
        assert_serves(engine, toy, tolerance=0.08)


@NEEDS_1_0
def test_fp8_blocks_that_two_ranks_split(tmp_path):
    toy = packed_toy("qwen3_moe-in_blocks", "fp8_128", tmp_path)
    with serving(toy, tmp_path, variables=ON_TRITON, tp_size=2) as engine:
        assert_serves(engine, toy, tolerance=0.08)


def gpt_oss_in_mxfp4(folder):
    toy = quantised_toy("gpt_oss", "mxfp4", torch.bfloat16, folder)
    config = folder / "base" / "config.json"  # SGLang takes the router's type from there
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    return toy


@pytest.mark.parametrize("ranks", [1, since_1_0(2)])
def test_mxfp4_on_marlin(tmp_path, ranks):
    """Both sizes are padded. Of the width's three blocks, the first of two ranks gets two."""
    toy = gpt_oss_in_mxfp4(tmp_path)
    options = {"dtype": "bfloat16", "moe_runner_backend": "marlin", "tp_size": ranks}
    options |= {"attention_backend": "triton"}  # for the sinks
    names = "fused", "fused_with_attention"
    with serving(toy, tmp_path, names, variables=ON_MARLIN | IN_TORCH, **options) as engine:
        assert_serves(engine, toy, names, 0.06)


@NEEDS_1_0
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"lora_backend": "triton_v2", "tp_size": 2}),
        ("glm4_moe", {"moe_runner_backend": "marlin"} | UNFUSED),
    ],
)
def test_mxfp4_experts_in_an_fp8_checkpoint(tmp_path, family, options):
    toy = packed_toy(f"{family}-in_blocks", "mxfp4_in_fp8", tmp_path)
    with serving(toy, tmp_path, variables=ON_MARLIN, dtype="bfloat16", **options) as engine:
        assert_serves(engine, toy, tolerance=0.06)


@NEEDS_1_0
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"dtype": "bfloat16"}, "Pass --moe-runner-backend marlin"),
        ({"moe_runner_backend": "marlin"}, "Pass --dtype bfloat16"),
    ],
)
def test_mxfp4_that_marlin_does_not_get_is_refused(tmp_path, options, remedy):
    toy = packed_toy("qwen3_moe-in_blocks", "mxfp4_in_fp8", tmp_path)
    with pytest.raises(ConnectionError), serving(toy, tmp_path, variables=ON_MARLIN, **options):
        pass
    assert remedy in (tmp_path / "engine.log").read_text()


def test_the_start_compares_packed_experts(tmp_path):
    toy = packed_toy("qwen3_moe-in_blocks", "compressed_int4", tmp_path)
    variables = ON_MARLIN | {"TEST_EXPERTS_SCALE": "1.25"}
    with pytest.raises(ConnectionError), serving(toy, tmp_path, variables=variables):
        pass
    assert "computes otherwise" in (tmp_path / "engine.log").read_text()
