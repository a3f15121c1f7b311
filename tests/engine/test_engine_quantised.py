"""Quantised checkpoints through real vLLM, against transformers and PEFT on their exact values."""

from importlib.util import find_spec

import pytest
import torch
import worker_probes
from hosts import needs
from parity import assert_matches_peft
from quantised_toys import assert_typically_near, quantised_toy
from test_engine_one_card import TWO_RANKS
from toy_models import LAYERS

pytestmark = pytest.mark.gpu
LONG_PROMPT = 136
prefers_humming = pytest.mark.skipif(
    not (find_spec("humming") and torch.cuda.is_available())
    or torch.cuda.get_device_capability() != (9, 0),
    reason="needs Humming, which vLLM prefers only on Hopper",
)
ON_HUMMING = [needs("0.36"), prefers_humming]


def assert_serves(engine, *backend, ranks=1):
    assert engine.call("on_workers", worker_probes.experts_backends) == [{backend}] * ranks


@pytest.mark.parametrize("scheme", ["awq", "gptq", "compressed"])
@pytest.mark.parametrize(
    ("asked", "backend", "width"),
    [
        pytest.param("marlin", "MarlinExperts", 128, id="marlin"),
        pytest.param("auto", "HummingIndexedExperts", 96, id="humming", marks=ON_HUMMING),
    ],
)
def test_int4(start, tmp_path, scheme, asked, backend, width):
    toy = quantised_toy("qwen3_moe", scheme, torch.float16, tmp_path)
    with start(toy, "gpu", moe_backend=asked) as engine:
        assert_serves(engine, backend, "packed", 128, width)
        assert engine.log.read_text().count("moelora keeps Humming") == (asked == "auto")
        cases = [toy.case(name) for name in (None, "per_expert", "fused_with_attention")]
        assert_matches_peft(engine, cases)
        assert_matches_peft(engine, [toy.case("fused", LONG_PROMPT), *cases])


@needs("0.36")
@prefers_humming
def test_int4_in_large_batches_on_hummings_grouped_gemm(start, tmp_path):
    toy = quantised_toy("qwen3_moe-wide_experts", "gptq", torch.float16, tmp_path)
    graphs = {"cudagraph_capture_sizes": [8, 1024]}
    with start(toy, "gpu", max_num_batched_tokens=1024, compilation_config=graphs) as engine:
        assert engine.call("on_workers", worker_probes.grouped_gemms) == [2]
        # The batch with no adapter runs our kernels too, and must not meet the slots before it.
        for names in ((None, "per_expert", "fused"), (None,) * 3, ("fused_with_attention",) * 3):
            assert_matches_peft(engine, [toy.case(name, LONG_PROMPT) for name in names * 2])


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


@pytest.mark.parametrize(
    ("options", "backend", "sizes"),
    [
        pytest.param({"moe_backend": "marlin"}, "MarlinExperts", (256, 128), id="marlin"),
        pytest.param({}, "HummingIndexedExperts", (128, 128), id="humming", marks=ON_HUMMING),
        # The first rank has two blocks of 32 columns, and the second has one.
        pytest.param(TWO_RANKS, "HummingIndexedExperts", (128, 64), id="tensor", marks=ON_HUMMING),
        pytest.param(
            TWO_RANKS | {"enable_expert_parallel": True},
            *("HummingIndexedExperts", (128, 128)),
            id="expert",
            marks=ON_HUMMING,
        ),
    ],
)
def test_mxfp4_gpt_oss(start, tmp_path, options, backend, sizes):
    toy = quantised_toy("gpt_oss", "mxfp4", torch.bfloat16, tmp_path)
    with start(toy, "gpu", dtype="bfloat16", **options) as engine:
        engine.assert_moelora_serves("FusedMoE3DWithLoRA")
        ranks = options.get("tensor_parallel_size", 1)
        assert_serves(engine, backend, "packed", *sizes, ranks=ranks)
        cases = [toy.case(name) for name in (None, "fused", "fused_with_attention")]
        assert_typically_near(engine, toy, cases, 0.06)
        assert_typically_near(engine, toy, [toy.case("fused", LONG_PROMPT), *cases], 0.06)
