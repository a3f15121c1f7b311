"""FP8 checkpoints through real SGLang, against PEFT on their exact values."""

import pytest
import torch
from quantised_toys import assert_typically_near, quantised_toy
from sglang_engine import start

ADAPTERS = ("per_expert", "fused_with_attention", "dora")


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
