"""Quantised checkpoints through real vLLM, against transformers and PEFT on their exact values."""

import pytest
import torch
import worker_probes
from parity import assert_matches_peft
from quantised_toys import assert_typically_near, quantised_toy
from toy_models import LAYERS

pytestmark = pytest.mark.gpu
LONG_PROMPT = 136


def assert_serves(engine, *backend):
    assert engine.call("on_workers", worker_probes.experts_backends) == [{backend}]


@pytest.mark.parametrize("scheme", ["awq", "gptq"])
def test_int4(start, tmp_path, scheme):
    toy = quantised_toy("qwen3_moe", scheme, torch.float16, tmp_path)
    with start(toy, "gpu") as engine:
        assert_serves(engine, "MarlinExperts", "packed", 128, 128)
        cases = [toy.case(name) for name in (None, "per_expert", "fused_with_attention")]
        assert_matches_peft(engine, cases)
        assert_matches_peft(engine, [toy.case("fused", LONG_PROMPT), *cases])


def test_fp8(start, tmp_path):
    toy = quantised_toy("qwen3_moe", "fp8", torch.bfloat16, tmp_path)
    with start(toy, "gpu", dtype="bfloat16") as engine:
        assert_serves(engine, "TritonExperts", "fp8", 128, 96)
        cases = [toy.case(name) for name in (None, "per_expert", "fused")]
        assert_typically_near(engine, toy, cases, 0.08)
        assert_typically_near(engine, toy, [toy.case("fused", LONG_PROMPT), *cases], 0.08)


def test_fp8_in_blocks_with_linear_layers_on_our_gemm(start, tmp_path):
    toy = quantised_toy("qwen3_moe-in_blocks", "fp8_128", torch.bfloat16, tmp_path)
    with start(toy, "gpu", dtype="bfloat16", variables={"VLLM_USE_DEEP_GEMM": "0"}) as engine:
        assert_serves(engine, "TritonExperts", "fp8_block", 256, 128)
        assert engine.call("on_workers", worker_probes.layers_on_our_gemm) == [3 * LAYERS]
        cases = [toy.case(name) for name in (None, "per_expert", "fused_with_attention")]
        for batch in (cases, cases[2:], [toy.case("fused_with_attention", LONG_PROMPT), *cases]):
            assert_typically_near(engine, toy, batch, 0.15)


def test_mxfp4_gpt_oss_needs_no_flag(start, tmp_path):
    toy = quantised_toy("gpt_oss", "mxfp4", torch.bfloat16, tmp_path)
    with start(toy, "gpu", dtype="bfloat16") as engine:
        engine.assert_moelora_serves("FusedMoE3DWithLoRA")
        assert_serves(engine, "MarlinExperts", "packed", 256, 128)
        cases = [toy.case(name) for name in (None, "fused", "fused_with_attention")]
        assert_typically_near(engine, toy, cases, 0.06)
        assert_typically_near(engine, toy, [toy.case("fused", LONG_PROMPT), *cases], 0.06)
