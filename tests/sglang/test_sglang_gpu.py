"""Whole SGLang engines on a GPU, with CUDA graphs on."""

import operator
import os
import random
import shutil

import pytest
import test_sglang_modes as modes
import test_sglang_parity as qwen3
from packed_toys import packed_toy
from parity import Toy, assert_matches_peft
from safetensors.torch import save_file
from sglang_engine import start
from test_sglang_llada2 import NEW_TOKENS, ROUTINGS, model_with_adapters
from test_sglang_quantised import assert_serves, gpt_oss_in_mxfp4, serving
from test_sglang_replays import ADAPTERS, paths, replays

pytestmark = pytest.mark.gpu

REQUESTS = 24
# Merged weights round differently in float16, which flips a near tie in up to a third of requests.
MIN_SHARE_ALIKE = 0.5
WITH_EXTRAS = {"MOELORA_NORMS": "1", "MOELORA_EXPERT_DORA": "1"}
EXTRA_NAMES = "norm", "norms", "dora"
BUCKETS = [16, 32, 64, 128, 256, 512]


def start_on_gpu(model, folder, variables=(), **overrides):
    variables = dict(variables) | {
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),  # without the CPU's stand-ins
        "SGLANG_USE_CPU_ENGINE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_MODULES_CACHE": str(folder / "modules"),
    }
    options = {
        "device": "cuda",
        "attention_backend": "triton",  # it takes heads as small as the toys'
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "mem_fraction_static": 0.5,
        "disable_cuda_graph": False,
        "disable_decode_cuda_graph": False,
        "cuda_graph_bs_decode": [1, 8],  # so most batches are padded
        "decode_log_interval": 1,
        qwen3.SLOTS: 3,
    }
    return start(model, folder, "gpu", variables, **options | overrides)


def assert_served_in_graphs(engine):
    log = engine.log.read_text()
    assert "moelora replaced the LoRA manager" in log and "Triton kernels" in log
    assert "cuda graph: True" in log


def test_qwen3_moe_matches_peft(tmp_path):
    toy = Toy("qwen3_moe", tmp_path)
    adapters = {name: toy.adapter_path(name) for name in qwen3.AT_START}
    with start_on_gpu(toy.path, tmp_path, lora_paths=adapters) as engine:
        qwen3.test_the_base_and_adapters_in_different_layouts(toy, engine)
        qwen3.test_load_and_unload(toy, engine)
        assert_served_in_graphs(engine)


@pytest.mark.parametrize("family", ADAPTERS)
@pytest.mark.parametrize("variables", [{}, WITH_EXTRAS], ids=["plain", "norms and DoRA"])
def test_prefill_graphs(tmp_path, family, variables):
    toy = Toy(family, tmp_path)
    names = [one for one in ADAPTERS[family] if variables or not one.endswith(EXTRA_NAMES)]
    options = {"cuda_graph_backend_prefill": "breakable", "cuda_graph_bs_prefill": BUCKETS}
    with start_on_gpu(toy.path, tmp_path, variables, lora_paths=paths(toy, names), **options) as on:
        for length in (10, 45, 150):
            for batch in ((names[0], None, names[1]), names[-2:], (None,)):
                assert replays(on, [toy.case(name, length) for name in batch]) == {True}


@pytest.mark.parametrize("family", ADAPTERS)
def test_torch_compile(tmp_path, family):
    toy, names = Toy(family, tmp_path), ADAPTERS[family]
    options = {"enable_torch_compile": True, "lora_paths": paths(toy, names)}
    variables = WITH_EXTRAS | {"TORCHDYNAMO_DISABLE": "0"}
    with start_on_gpu(toy.path, tmp_path, variables, **options) as engine:
        for batch in (names[:1], (*names, None), (None,)):
            assert_matches_peft(engine, [toy.case(name) for name in batch])
        assert_served_in_graphs(engine)


@pytest.mark.parametrize(
    ("scheme", "options", "tolerance"),
    [
        ("awq", {}, None),
        ("gptq", {}, None),
        ("compressed_int4", {}, None),
        ("compressed_int4", {"moe_runner_backend": "triton"}, None),
        ("nvfp4", {"dtype": "bfloat16"}, 0.08),
        ("compressed_fp8", {}, 0.08),
        ("w8a8_int8", {}, 0.08),
    ],
    ids=["awq", "gptq", "int4", "int4 on triton", "nvfp4", "fp8 by row", "int8"],
)
def test_quantised_experts(tmp_path, scheme, options, tolerance):
    with_linears = scheme in ("awq", "gptq", "compressed_int4")
    toy = packed_toy("qwen3_moe-in_blocks", scheme, tmp_path, with_linears)
    with serving(toy, tmp_path, start=start_on_gpu, **options) as engine:
        assert_serves(engine, toy, tolerance=tolerance)
        assert_served_in_graphs(engine)


def test_quantised_gpt_oss(tmp_path):
    toy, names = gpt_oss_in_mxfp4(tmp_path), ("fused", "fused_with_attention")
    options = {"dtype": "bfloat16", "moe_runner_backend": "marlin"}
    with serving(toy, tmp_path, names, start_on_gpu, **options) as engine:
        assert_serves(engine, toy, names, 0.06)
        assert_served_in_graphs(engine)


@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK"])
def test_drafts_of_whole_blocks(tmp_path, algorithm):
    toy = Toy("qwen3_moe", tmp_path)
    options = modes.block_draft(toy, tmp_path / "draft", algorithm)
    with serving(toy, tmp_path, modes.ADAPTERS, start_on_gpu, **options) as engine:
        modes.assert_verifies(engine, toy)
        assert_served_in_graphs(engine)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_llada2_gives_the_tokens_of_the_merged_models(tmp_path, routing):
    model, merged, options = model_with_adapters(tmp_path, routing)
    draw, names = random.Random(0), [*merged, None]
    prompts = [draw.sample(range(1, 10**5), draw.randrange(3, 10)) for _ in range(REQUESTS)]
    with start_on_gpu(model, tmp_path, **options) as engine:

        def generate(adapters):
            answers = engine.call(
                "generate",
                input_ids=[prompt for prompt in prompts for _ in adapters],
                lora_path=adapters * REQUESTS,
                sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS},
            )
            return [answer["output_ids"] for answer in answers]

        served, expected = generate(names), {None: generate([None])}
        assert_served_in_graphs(engine)
        for name, weights in merged.items():
            folder = shutil.copytree(model, tmp_path / f"merged-{name}")
            save_file(weights, folder / "model.safetensors")
            assert engine.call("update_weights_from_disk", model_path=str(folder))[0]
            expected[name] = generate([None])

    def share_alike(name, other):
        own = served[names.index(name) :: len(names)]
        return sum(map(operator.eq, own, expected[other])) / REQUESTS

    shares = {(name, other): share_alike(name, other) for name in names for other in names}
    print(routing, {name: f"{shares[name, name]:.0%} alike" for name in names})
    assert {len(tokens) for tokens in served} == {NEW_TOKENS}
    for (name, other), share in shares.items():
        assert share >= MIN_SHARE_ALIKE if name == other else share == 0, shares
