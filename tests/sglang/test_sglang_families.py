"""The other families through real SGLang against PEFT."""

import pytest
from parity import Toy, assert_matches_peft
from sglang_engine import start

COMMON = ("fused_with_attention", "dora_head", "embedding_and_head")
INTERPRETED = {"mode": "interpret"}  # for SGLang's own Triton kernels
WITH_SINKS = INTERPRETED | {"attention_backend": "triton"}


@pytest.mark.parametrize(
    ("family", "adapter", "options"),
    [
        ("mixtral", "whole_router", {}),
        ("olmoe-ungrouped", "whole_router", {}),
        ("granitemoe", "fused", {}),
        ("qwen2_moe", "shared_and_routed", INTERPRETED),
        ("gpt_oss", "whole_router", WITH_SINKS),
        ("gpt_oss", "biases", WITH_SINKS | {"tp_size": 2}),
    ],
)
def test_a_mixed_batch(tmp_path, family, adapter, options):
    toy, names = Toy(family, tmp_path), (*COMMON, adapter)
    paths = {name: toy.adapter_path(name) for name in names}
    with start(toy.path, tmp_path, lora_paths=paths, **options) as engine:
        assert_matches_peft(engine, [toy.case(name) for name in (*names, None)])
        assert_matches_peft(engine, [toy.case(None)])
