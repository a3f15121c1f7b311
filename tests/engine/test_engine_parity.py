"""Logprobs through real vLLM against float32 transformers and PEFT."""

import re

import pytest
import worker_probes
from hosts import GPU, needs
from launching import FORKED_RANKS, announcements
from linear_cases import KINDS, check_every_kind
from parity import NEW_TOKENS, TOLERANCE, assert_matches_peft
from quantised_toys import assert_typically_near
from server import serve
from toy_models import LAYERS

from moelora_patches.vllm.versions.release import since

FAMILIES = ("qwen3_moe", "mixtral", "granitemoe")
MIXED = ("per_expert", "fused_with_attention", "all_linear")
SWAPPED_IN = ("down_only", "per_expert_sparse", "gate_up_only")
LONG_PROMPT = 136


def matrix(default):
    """Every family in every mode. CPU pairs outside `default` need --full-matrix."""
    for family in FAMILIES:
        yield pytest.param(family, "gpu", marks=pytest.mark.gpu)
        for mode in ("torch", "interpret"):
            marks = () if (family, mode) in default else pytest.mark.full_matrix
            yield pytest.param(family, mode, marks=marks)


def check_mixed_batch_and_swaps(engine, toy):
    # Decoding must take the GEMV path alone and the staged one in a batch; long prompts are fused.
    paths = r"gemv to 1 tokens, staged to (\d+) tokens, fused"
    staged_limit = re.search(paths, announcements(engine.log)[0])
    assert staged_limit and 5 <= int(staged_limit[1]) < LONG_PROMPT
    mixed = [toy.case(name) for name in (None, *MIXED)]
    assert_matches_peft(engine, [toy.case("per_expert", LONG_PROMPT), *mixed])
    # There are three slots, so these evict the first three, and then give way to them again.
    swapped_in = [toy.case(name) for name in SWAPPED_IN]
    assert_matches_peft(engine, [toy.case("gate_up_only", LONG_PROMPT), *swapped_in])
    assert_matches_peft(engine, mixed[::-1])
    assert_matches_peft(engine, [toy.case("all_linear")])


@pytest.mark.parametrize(
    ("family", "mode"),
    list(matrix([*((family, "torch") for family in FAMILIES), ("qwen3_moe", "interpret")])),
)
def test_offline(toys, start, family, mode):
    toy = toys(family)
    with start(toy, mode) as engine:
        engine.assert_moelora_serves()
        if mode == "gpu":
            assert engine.call("compilation") == ("VLLM_COMPILE", "FULL_AND_PIECEWISE")
        check_mixed_batch_and_swaps(engine, toy)
        assert_matches_peft(engine, [toy.case(None)])
        if since("0.35"):  # the runner now leaves out its LoRA steps, until an adapter comes
            engine.call("on_workers", worker_probes.lora_steps)
            assert_matches_peft(engine, [toy.case(None)] * 2)
            assert engine.call("on_workers", worker_probes.lora_steps) == [0]
            assert_matches_peft(engine, [toy.case(None), toy.case("all_linear")])
            assert engine.call("on_workers", worker_probes.lora_steps) == [NEW_TOKENS]


def large_batches(toy):
    return [
        [toy.case(name, LONG_PROMPT) for name in (None, *names)] * 2
        for names in (MIXED, SWAPPED_IN)
    ]


def distance_from_eager(engine, toy):
    in_graphs = [answer for batch in large_batches(toy) for answer in engine.generate(batch)]
    engine.call("on_workers", worker_probes.stop_using_graphs)
    eager = [answer for batch in large_batches(toy) for answer in engine.generate(batch)]
    distance = max(
        abs(one[token] - other[token])
        for (_, ones), (_, others) in zip(in_graphs, eager, strict=True)
        for one, other in zip(ones, others, strict=True)
        for token in one.keys() & other.keys()
    )
    print(f"with and without graphs: {distance:.4f} apart")
    return distance


@pytest.mark.gpu
@needs("0.35")
def test_large_steps_run_in_graphs_by_default(toys, start):
    toy = toys("qwen3_moe")
    with start(toy, "gpu", max_num_batched_tokens=1024, compilation_config={}) as engine:
        assert engine.call("on_workers", worker_probes.largest_graph) == [1024]
        check_mixed_batch_and_swaps(engine, toy)
        for batch in large_batches(toy):
            assert_matches_peft(engine, batch)
        assert distance_from_eager(engine, toy) < TOLERANCE


@pytest.mark.gpu
@needs("0.35")
def test_large_steps_with_flash_attention(toys, start):
    """In bfloat16, whose rounding sends a few tokens to other experts than the reference's."""
    toy, options = toys("qwen3_moe"), {"attention_backend": "FLASH_ATTN", "dtype": "bfloat16"}
    with start(toy, "gpu", max_num_batched_tokens=1024, compilation_config={}, **options) as engine:
        assert engine.call("on_workers", worker_probes.steps_with_fixed_splits) == [[512]]
        for batch in large_batches(toy):
            assert_typically_near(engine, toy, batch, 0.06)
        assert distance_from_eager(engine, toy) < TOLERANCE


@pytest.mark.parametrize(("family", "mode"), list(matrix([("granitemoe", "torch")])))
def test_serve(toys, tmp_path, family, mode):
    toy = toys(family)
    as_users_start_it = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serve(toy, mode, MIXED + SWAPPED_IN, tmp_path, as_users_start_it) as server:
        server.assert_moelora_serves()
        check_mixed_batch_and_swaps(server, toy)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("qwen2_moe", "torch"),
        ("glm4_moe", "torch"),
        pytest.param("glm4_moe", "interpret", marks=pytest.mark.full_matrix),
        pytest.param("qwen2_moe", "gpu", marks=pytest.mark.gpu),
        pytest.param("glm4_moe", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_shared_experts_beside_routed_ones(toys, start, family, mode):
    toy = toys(family)
    assert any("shared_expert" in name for name in lora_weights(toy, "shared_and_routed"))
    with start(toy, mode) as engine:
        engine.assert_moelora_serves()
        cases = [toy.case(None), toy.case("per_expert"), toy.case("shared_and_routed", LONG_PROMPT)]
        assert_matches_peft(engine, cases)


@pytest.mark.parametrize(
    "mode", ["torch", pytest.param("interpret", marks=pytest.mark.full_matrix), GPU]
)
def test_interleaved_experts_with_biases(toys, start, mode):
    toy = toys("gpt_oss")
    with start(toy, mode) as engine:
        engine.assert_moelora_serves("FusedMoE3DWithLoRA")
        cases = [toy.case(name) for name in (None, "fused_with_attention", "gate_up_only")]
        assert_matches_peft(engine, [*cases, toy.case("fused", LONG_PROMPT)])
        if mode != "gpu" and since("0.36"):  # on a GPU, the answers show it
            (dtypes,) = engine.call("on_workers", worker_probes.rope_dtypes_around_the_call_check)
            assert dtypes == ("torch.float32", "torch.float16")


@pytest.mark.parametrize("mode", ["torch", GPU])
def test_a_model_with_no_experts(toys, start, mode):
    toy = toys("qwen3")
    with start(toy, mode) as engine:
        assert re.search(
            rf" {4 * LAYERS} linear .* 0 LoRA layers stay",
            announcements(engine.log)[0],
        )
        ((arena, _),) = engine.call("on_workers", worker_probes.pool_bytes)
        (stock,) = engine.call("on_workers", worker_probes.stock_linear_bytes)
        ends = 2 * 3 * 16 * sum(toy.model(None).lm_head.weight.shape) * 2  # slots, rank, float16
        assert 1 < arena / (stock + ends) < 1.1  # the rest is for biases and gains
        engine.call("on_workers", worker_probes.host_metadata_updates)
        cases = [toy.case("linear_only", LONG_PROMPT), toy.case(None), toy.case("linear_sparse")]
        assert_matches_peft(engine, [toy.case("linear_sparse", LONG_PROMPT)])
        (adapted,) = engine.call("on_workers", worker_probes.adapted_linear_layers)
        assert adapted == {"qkv_proj", "gate_up_proj", "down_proj"}
        assert_matches_peft(engine, cases)
        assert_matches_peft(engine, [toy.case(None)])
        (updates,) = engine.call("on_workers", worker_probes.host_metadata_updates)
        assert updates == 0


@pytest.mark.parametrize("is_fully_sharded", [False, True])
def test_tensor_parallel(toys, start, is_fully_sharded):
    toy, options = toys("qwen3_moe"), {"fully_sharded_loras": is_fully_sharded}
    with start(toy, "torch", tensor_parallel_size=2, variables=FORKED_RANKS, **options) as engine:
        assert len(engine.call("on_workers", "moe_layer_classes")) == 2
        engine.assert_moelora_serves()
        check_mixed_batch_and_swaps(engine, toy)
        assert_matches_peft(engine, [toy.case("per_expert_dora"), toy.case("fused")])
        if is_fully_sharded:  # two ranks are at hand, so try the classes that this model lacks
            whole = ("variable", "replicated", "router", "column, not parallel")
            cut = [kind for kind in KINDS if not kind.startswith(whole)]
            assert engine.call("on_workers", check_every_kind) == [cut, cut]


@pytest.mark.parametrize(
    ("placement", "is_fully_sharded", "mode"),
    [
        ("round_robin", False, "torch"),
        pytest.param("linear", True, "torch", marks=pytest.mark.full_matrix),
        pytest.param("linear", False, "interpret", marks=pytest.mark.full_matrix),
    ],
)
@needs("0.21")
def test_expert_parallel(toys, start, placement, is_fully_sharded, mode):
    toy, options = toys("glm4_moe"), {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    options |= {"expert_placement_strategy": placement, "fully_sharded_loras": is_fully_sharded}
    with start(toy, mode, variables=FORKED_RANKS, **options) as engine:
        engine.assert_moelora_serves()
        first, _ = engine.call("on_workers", worker_probes.own_experts)
        assert first == ([0, 1, 2, 3] if placement == "linear" else [0, 2, 4, 6])
        assert_matches_peft(engine, [toy.case("fused")])
        half = sum(weight.numel() for weight in lora_weights(toy, "fused").values())  # in float16
        assert engine.call("on_workers", worker_probes.pooled_bytes) == [half, half]
        cases = [toy.case(None), toy.case("per_expert_sparse"), toy.case("fused_with_attention")]
        assert_matches_peft(engine, cases)
        assert_matches_peft(engine, [*cases, toy.case("shared_and_routed", LONG_PROMPT)])
        assert_matches_peft(engine, [toy.case("per_expert_sparse_dora")])


@pytest.mark.full_matrix
def test_pipeline_parallel(toys, start):
    toy = toys("qwen3_moe")
    with start(toy, "torch", pipeline_parallel_size=2) as engine:
        engine.assert_moelora_serves()
        check_mixed_batch_and_swaps(engine, toy)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_all_linear_has_a_router_and_a_doubled_gate_up(toys, family):
    """Holds PEFT to the layout that the tests above rely on it to write."""
    weights = lora_weights(toys(family), "all_linear")
    layer = "base_model.model.model.layers.0.mlp"
    experts = len(weights[f"{layer}.gate.lora_B.default.weight"])
    assert len(weights[f"{layer}.experts.base_layer.lora_A.default.weight"]) == experts * 32
    assert len(weights[f"{layer}.experts.lora_A.default.weight"]) == experts * 16


def lora_weights(toy, adapter):
    return {name: w for name, w in toy.model(adapter).named_parameters() if "lora_" in name}
