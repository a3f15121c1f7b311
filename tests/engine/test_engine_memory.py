"""The device memory that expert adapters take: against stock's, and under MOELORA_POOL_GB."""

import dataclasses
import re
from pathlib import Path

import pytest
import worker_probes
from hosts import GPU, needs
from offline import EngineError
from parity import assert_matches_peft, assert_near_peft
from safetensors.torch import load_file
from toy_models import LAYERS

SLOTS, EXPERTS = 3, 8
TABLE_ENTRY_BYTES = 96


def measure(engine, probe):
    (size,) = engine.call("on_workers", probe)
    return size


@pytest.mark.parametrize(
    ("family", "our_flags", "stock_flags"),
    [
        # Stock admits the doubled gate_up of PEFT's all-linear only at twice the flag.
        ("qwen3_moe", {"max_lora_rank": 16}, {"max_lora_rank": 32}),
        ("qwen3_moe", {"max_expert_lora_rank": 8}, {"max_expert_lora_rank": 8}),
        pytest.param(
            "gpt_oss", {"max_lora_rank": 16}, {"max_lora_rank": 32}, marks=pytest.mark.full_matrix
        ),
        # On a 3D model, stock admits a separate gate and up only in its mixed format.
        pytest.param(
            "gpt_oss",
            {"max_expert_lora_rank": 8},
            {"max_expert_lora_rank": 8, "enable_mixed_moe_lora_format": True},
            marks=pytest.mark.full_matrix,
        ),
    ],
    ids=["2d-default", "2d-expert-rank", "3d-default", "3d-expert-rank"],
)
@needs("0.35")
def test_no_more_than_stock_needs_for_the_same_adapters(
    toys, start, family, our_flags, stock_flags
):
    options = {"max_loras": SLOTS, "lora_target_modules": ["experts"]}
    with start(toys(family), "torch", **options, **our_flags) as engine:
        arena, table = measure(engine, worker_probes.pool_bytes)
        assert measure(engine, worker_probes.layer_buffer_bytes) == 0
    with start(toys(family), "interpret", selected=False, **options, **stock_flags) as engine:
        stock = measure(engine, worker_probes.layer_buffer_bytes)
    print(f"{family}, {our_flags}: arena {arena:,} + table {table:,} bytes; stock {stock:,}")
    assert 0 < arena <= stock
    assert table == SLOTS * LAYERS * EXPERTS * TABLE_ENTRY_BYTES
    if our_flags == {"max_lora_rank": 16}:
        assert arena + table < stock


def test_a_set_budget_admits_what_fits_and_the_engine_outlives_a_refusal(toys, start):
    toy = toys("qwen3_moe")

    def float16_bytes(name):
        weights = load_file(Path(toy.adapter_path(name), "adapter_model.safetensors"))
        return 2 * sum(tensor.numel() for tensor in weights.values())

    large, medium, small = map(float16_bytes, ("fused", "gate_up_only", "down_only"))
    budget = medium + small
    assert budget < large
    variables = {"MOELORA_POOL_GB": repr(budget / 2**30)}
    with start(toy, "torch", max_loras=2, max_cpu_loras=4, variables=variables) as engine:
        assert measure(engine, worker_probes.pool_bytes)[0] == budget
        with pytest.raises(EngineError, match=f"{large:,} bytes.*{budget:,}.*MOELORA_POOL_GB"):
            engine.add("fused", toy.adapter_path("fused"))
        filling = [toy.case("gate_up_only"), toy.case("down_only"), toy.case(None)]
        assert_matches_peft(engine, filling)

        # It fits alone, so it waits until its twin's requests have ended.
        twin = dataclasses.replace(toy.case("gate_up_only"), adapter="twin")
        assert_matches_peft(engine, [*filling, twin, *filling])

        engine.pin("gate_up_only")
        sizes = f"{medium:,} bytes.*pinned adapters leave {small:,}"
        with pytest.raises(EngineError, match=sizes):
            engine.pin("twin")
        assert re.search(sizes, engine.outcomes([twin])[0])
        assert_matches_peft(engine, filling)
        engine.remove("gate_up_only")
        assert_matches_peft(engine, [twin])


@pytest.mark.parametrize(
    "mode", ["torch", pytest.param("interpret", marks=pytest.mark.full_matrix), GPU]
)
def test_experts_in_8_bits(toys, start, mode):
    toy, names = toys("qwen3_moe"), ("per_expert", "fused_with_attention", "down_only")
    cases = [toy.case(None), *map(toy.case, names), toy.case("per_expert", 136)]
    with start(toy, mode, variables={"MOELORA_EXPERT_BITS": "8"}) as engine:
        with pytest.raises(EngineError, match="MOELORA_EXPERT_BITS"):
            engine.add("dora", toy.adapter_path("per_expert_dora"))
        assert_near_peft(engine, cases)
