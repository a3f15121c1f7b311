"""Each kernel path, in Triton and in torch, against a float32 reference."""

import random
from dataclasses import replace

import pytest
import torch
from layer_cases import FP8_BLOCKS, Case, relative_error

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.launch.tiles import (
    FusedPlan,
    GemmTile,
    GemvPlan,
    GemvTile,
    PairTile,
    RowTile,
    ShrinkTile,
    SortedPlan,
    StagedPlan,
)
from moelora_kernels.moe import sort
from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, LayerShape
from moelora_kernels.reference import sorted_torch

STAGED = StagedPlan(PairTile(8, 64), PairTile(16, 32), PairTile(16, 64))
SHRINK, GEMM = ShrinkTile(2, 2, 32, rows=16), GemmTile(32, 32, units=2, group=2)
FUSED = FusedPlan(16, 128, SHRINK, GEMM, SHRINK, GEMM)
TMA = replace(GEMM, tma=True)
FUSED_TMA = replace(FUSED, rows=128, gate_up=TMA, down=TMA)
SORTED = SortedPlan(16, 128, SHRINK, RowTile(16, 4, steps=2), SHRINK, RowTile(32, 1, steps=2))
GEMV = GemvPlan(GemvTile(16, 1), PairTile(16, 32), GemvTile(32, 1))
MIXED = [(8, "separate"), None, (20, "fused"), (3, "shared"), (17, "uneven")]
ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "clamped": Activation(limit=0.8),
    "gpt_oss": replace(GPT_OSS_SWIGLU, limit=1.5),
    "step": Activation("silu_step", limit=0.5),
    "situ": Activation("situ", alpha=0.6),
    "relu2_ungated": Activation("relu2", gated=False),
}

each_path = pytest.mark.parametrize(
    "plan", [STAGED, SORTED, FUSED, GEMV], ids=["staged", "sorted", "fused", "gemv"]
)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Scratch space that a kernel reads before any has written it must show in the result."""

    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def small_shape(device, **changes):
    # Triton's interpreter computes bfloat16 wrongly.
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    return replace(LayerShape(5, 2, 72, 40, dtype), **changes)


def check_both(case, plan, tokens, **batch):
    x, routing = case.batch(tokens, **batch)
    for kernels in (TRITON, TORCH):
        case.check(case.run(kernels, plan, x, routing), x, routing)


@each_path
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow
def test_activations_with_biases(device, plan, name):
    shape = small_shape(device, activation=ACTIVATIONS[name])
    check_both(Case.make(shape, MIXED, device, bias=True), plan, 8, padding=1)


@each_path
def test_ranks_1_to_256_in_one_batch(device, plan):
    adapters = [(1, "separate"), (256, "fused"), (16, "shared"), (65, "separate")]
    check_both(Case.make(small_shape(device, experts=3), adapters, device), plan, 5)


@each_path
def test_router_weight_on_input(device, plan):
    shape = small_shape(device, top_k=1, weight_on_input=True)
    case = Case.make(shape, MIXED, device)
    x, routing = case.batch(8)
    routing.weights.fill_(0.3)
    for kernels in (TRITON, TORCH):
        case.check(case.run(kernels, plan, x, routing), x, routing)


@each_path
def test_adapter_dtype_differs_from_the_models(device, plan):
    shape = small_shape(device)
    other = torch.float16 if shape.dtype == torch.bfloat16 else torch.bfloat16
    check_both(Case.make(shape, MIXED, device, lora_dtype=other), plan, 6)


@pytest.mark.parametrize("plan", [STAGED, SORTED], ids=["staged", "sorted"])
def test_a_host_that_leaves_the_router_weight_to_the_sum(device, plan):
    shape = small_shape(device, unweighted_rows=True)
    check_both(Case.make(shape, MIXED, device, bias=True), plan, 8, padding=2)


@pytest.mark.parametrize(("name", "tokens", "skew"), [("silu", 8, 0.0), ("gpt_oss", 70, 5.0)])
def test_a_host_whose_rows_are_sorted_by_expert(device, name, tokens, skew):
    shape = small_shape(device, activation=ACTIVATIONS[name], unweighted_rows=True)
    case = Case.make(shape, MIXED, device, bias=True)
    x, routing = case.batch(tokens, skew=skew, padding=2)
    routing.experts[::3, 0] = -1  # on another rank
    for kernels in (TRITON, TORCH):
        case.check(case.run_grouped(kernels, SORTED, x, routing), x, routing)


def test_float32_on_the_staged_path(device):
    check_both(Case.make(small_shape(device, dtype=torch.float32), MIXED, device), STAGED, 6)


@pytest.mark.parametrize("plan", [FUSED, FUSED_TMA, SORTED], ids=["pointers", "tma", "sorted"])
@pytest.mark.parametrize("name", ["silu", "gpt_oss"])
def test_skewed_routing_spans_tiles_and_leaves_experts_idle(device, plan, name):
    shape = small_shape(device, activation=ACTIVATIONS[name])
    check_both(
        Case.make(shape, MIXED, device), plan, 150 if plan.rows > 16 else 70, skew=5.0, padding=7
    )


@pytest.mark.parametrize("adapters", [MIXED[:1], MIXED[2:4], MIXED], ids=["one", "two", "many"])
def test_spare_programs_share_out_the_rows_of_a_shrink(device, adapters):
    shrink = ShrinkTile(1, 4, 32, rows=16)
    plan = replace(FUSED, rows=128, shrink_gate_up=shrink, shrink_down=shrink)
    check_both(Case.make(small_shape(device, experts=2), adapters, device), plan, 120)


@pytest.mark.parametrize("plan", [FUSED, FUSED_TMA], ids=["pointers", "tma"])
@pytest.mark.parametrize("scales", FP8_BLOCKS)
def test_fp8_weights_on_the_fused_path(device, plan, scales):
    case = Case.make(small_shape(device, experts=3, hidden=80, width=64), MIXED, device)
    check_both(case.in_fp8(FP8_BLOCKS[scales]), plan, 12, padding=1)


def test_a_short_tile_rounds_its_own_output_in_groups_narrower_than_the_blocks(device):
    case = Case.make(small_shape(device, experts=3, hidden=128, width=256), MIXED, device)
    case, plan = case.in_fp8((128, 128)), replace(FUSED, gate_up=GemmTile(64, 128))
    x, routing = case.batch(12, padding=1)
    without_a_launch_to_round = replace(TRITON, quantise_rows=None)
    case.check(case.run(without_a_launch_to_round, plan, x, routing), x, routing)


@pytest.mark.parametrize("scales", FP8_BLOCKS)
def test_fp8_weights_on_the_gemv_path_round_nothing_more(device, scales):
    case = Case.make(small_shape(device, experts=3, hidden=80, width=64), MIXED, device)
    case = case.in_fp8(FP8_BLOCKS[scales])
    x, routing = case.batch(4, padding=1)
    for kernels in (TRITON, TORCH):
        assert case.check(case.run(kernels, GEMV, x, routing), x, routing) < 1e-2


@each_path
@pytest.mark.parametrize("seed", range(5))
def test_random_shapes(device, plan, seed):
    pick = random.Random(seed)
    experts = pick.randint(1, 13)
    shape = small_shape(
        device,
        experts=experts,
        top_k=pick.randint(max(1, experts - 3), experts),
        hidden=pick.randint(17, 90),
        width=pick.randint(9, 50),
        activation=pick.choice(list(ACTIVATIONS.values())),
    )
    adapters = [(pick.randint(1, 40), style) for style in ("separate", "uneven", "shared")]
    case = Case.make(shape, adapters, device, bias=pick.random() < 0.5, seed=seed)
    check_both(case, plan, pick.randint(1, 5))


@each_path
@pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
def test_no_tokens_and_only_padding(device, plan, kernels):
    case = Case.make(small_shape(device), MIXED, device)
    assert case.run(kernels, plan, *case.batch(0)).shape == (0, 72)
    assert (case.run(kernels, plan, *case.batch(3, padding=3)) == 0).all()


@each_path
def test_a_released_slot_is_base(device, plan):
    case = Case.make(small_shape(device), [(8, "separate")], device)
    x, routing = case.batch(4)
    case.pool.release(0)
    case.pool.arena.fill_(torch.nan)
    base = case.reference(x, routing, adapted=False)
    assert relative_error(case.run(TRITON, plan, x, routing), base) < 1e-2
    assert relative_error(case.reference(x, routing), base) > 0.1


@pytest.mark.parametrize("tokens", [13, 150, 2200])
def test_sort_groups_the_pairs_and_tiles_cover_each_row_once(device, tokens):
    case = Case.make(small_shape(device), MIXED * 4, device)
    _, routing = case.batch(tokens, skew=1.0, padding=3)
    routing.experts[0] = 2  # the same expert twice, as a warm-up batch may have
    order = sort.sort_pairs(case.layer, routing, 16, 128)
    twin = sorted_torch.sort_pairs(case.layer, routing, 16, 128)
    routed = len(twin.pairs)
    pairs = order.pairs[:routed].long()
    assert sorted(pairs.tolist()) == sorted(twin.pairs.tolist())
    assert routing.experts.flatten()[pairs].tolist() == twin.experts.tolist()
    assert routing.slots[pairs // 2].remainder(21).tolist() == twin.slots.tolist()
    assert order.slots[:routed].tolist() == twin.slots.tolist()
    assert order.bounds.tolist() == twin.bounds.tolist()
    covered = [(row, e) for e, first, end, *_ in order.tiles.tolist() for row in range(first, end)]
    assert covered == list(enumerate(twin.experts.tolist()))
