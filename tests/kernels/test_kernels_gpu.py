"""Real sizes with the plans that serve them, CUDA graphs, syncs and compilation."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
from layer_cases import Case
from linear_kernel_cases import LinearCase
from test_int8_factors import check_rounded
from test_kernels import MIXED, poisoned_scratch  # noqa: F401
from test_stages import hosted_case

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.linear.layer import LinearShape
from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, LayerShape
from moelora_kernels.moe.paths import compile_plan
from moelora_plugin.tuning.linear_rule import OWN_GEMM_SIZES, linear_plan, own_gemm_plans
from moelora_plugin.tuning.plan_rule import fused_plan, gemv_plan, sorted_plan, staged_plan
from moelora_plugin.tuning.plans import PlanTable
from moelora_plugin.tuning.query import Card, PlanQuery

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
BF16 = torch.bfloat16
FP8_BLOCKS = {"fp8": (1, 2**30), "fp8_block": (128, 128)}
# The real hidden sizes and widths, with fewer experts where the reference would take minutes.
SHAPES = {
    "qwen3": LayerShape(128, 8, 2048, 768, BF16),
    "gpt_oss": LayerShape(8, 4, 2880, 2880, BF16, GPT_OSS_SWIGLU),
    "qwen2": LayerShape(15, 6, 2048, 1408, BF16),
    "mixtral": LayerShape(4, 2, 4096, 14336, BF16),
    "deepseek_shard": LayerShape(24, 8, 7168, 256, BF16),
    "float16": LayerShape(32, 8, 1024, 512, torch.float16),
    "packed": LayerShape(8, 4, 2880, 2880, BF16, GPT_OSS_SWIGLU, weights="packed"),
    "fp8": LayerShape(16, 8, 2048, 768, BF16, weights="fp8"),
    "many_in_fp8": LayerShape(64, 4, 2048, 768, BF16, weights="fp8_block"),
    "fp8_block": LayerShape(16, 8, 2048, 768, BF16, weights="fp8_block"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_plan_at_real_sizes(name):
    shape = SHAPES[name]
    largest = 64 if shape.experts > 32 else 256
    adapters = [
        (1, "separate"),
        (16, "fused"),
        (largest, "separate"),
        (8, "shared"),
        (40, "uneven"),
    ]
    case = Case.make(shape, adapters, CUDA, bias=name == "gpt_oss")
    if shape.is_fp8:
        case = case.in_fp8(FP8_BLOCKS[shape.weights])
    plans, slots = PlanTable(shape, largest, 8192, CUDA), case.batch(1)[1].slots
    plans.compile(
        partial(compile_plan, layer=case.layer, base=case.fp8_base or case.base, slots=slots)
    )
    counts = {plans[tokens]: tokens for tokens in (1, 3, 7, 13, 29, 61, 125, 250, 500, 1000, 8191)}
    worst = 0
    for plan, tokens in counts.items():
        x, routing = case.batch(tokens, skew=2 / shape.experts, padding=tokens // 10)
        out = case.run(TRITON, plan, x, routing)
        worst = max(worst, case.check(out, x, routing))
        assert torch.equal(out, case.run(TRITON, plan, x, routing))
    print(f"{name}: relative error at most {worst:.1e} over {len(counts)} plans")


@pytest.mark.parametrize("name", ["qwen3", "float16", "packed"])
def test_every_plan_with_factors_in_8_bits(name):
    shape = replace(SHAPES[name], int8_factors=True)
    case, plans = Case.make(shape, MIXED, CUDA), PlanTable(shape, 32, 8192, CUDA)
    for plan, tokens in {plans[tokens]: tokens for tokens in (1, 7, 29, 125, 500, 4000)}.items():
        check_rounded(case, plan, tokens + len(MIXED) + 1)  # so that every slot has a token


PERSISTENT = {
    "tails": LayerShape(5, 2, 320, 192, BF16),
    "one step": LayerShape(3, 3, 64, 64, torch.float16, Activation("gelu_tanh")),
    "interleaved": LayerShape(4, 2, 576, 448, BF16, GPT_OSS_SWIGLU),
    "groups of tiles": LayerShape(3, 2, 4416, 2880, BF16),
    "weight on input": LayerShape(4, 1, 256, 128, BF16, weight_on_input=True),
    "fp8": LayerShape(6, 2, 384, 256, BF16, weights="fp8_block"),
}


@pytest.mark.parametrize("name", PERSISTENT)
def test_the_persistent_gemm(name):
    shape = PERSISTENT[name]
    query = PlanQuery(shape, 8192, 100, Card.of(CUDA))
    if not query.card.has_persistent_gemm:
        pytest.skip("needs Hopper")
    from moelora_kernels.moe.hopper.gemm import serves

    case, plan = Case.make(shape, [*MIXED, (100, "separate")], CUDA), fused_plan(query)
    case = case.in_fp8((128, 128)) if shape.is_fp8 else case
    plan = replace(plan, gate_up=replace(plan.gate_up, persistent=True))  # also for large experts
    assert plan.down.persistent and serves(case.layer, case.fp8_base or case.base)
    for tokens in (2, 70, 333, 9000):
        x, routing = case.batch(tokens, skew=1.0, padding=tokens // 10)
        out = case.run(TRITON, plan, x, routing)
        case.check(out, x, routing)
        assert all(torch.equal(out, case.run(TRITON, plan, x, routing)) for _ in range(20))
    assert (case.run(TRITON, plan, *case.batch(3, padding=3)) == 0).all()


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(2048, (4096, 512, 512)), (4096, (2880,)), (2880, (60,))]
)
def test_every_dense_plan_at_real_sizes(inputs, outputs):
    shape, ranks = (
        LinearShape(inputs, outputs, BF16),
        [(16, 16, 16), (256, 0, 1), (0, 0, 0), (7, 40, 8)],
    )
    case = LinearCase.make(shape, [own[: len(outputs)] for own in ranks], CUDA, max_tokens=8191)
    for tokens in (1, 5, 128, 300, 1000, 8191):
        (x, base), plan = case.batch(tokens), linear_plan(case.layer, tokens)
        out = case.add_to(base.clone(), TRITON, plan, x)
        print(f"{tokens} tokens: relative error {case.check(out, x, base):.1e}")
        assert torch.equal(out, case.add_to(base.clone(), TRITON, plan, x))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(2048, (4096, 512, 512)), (4096, (2048,)), (2048, (128,))]
)
def test_every_own_gemm_at_real_sizes(inputs, outputs, fp8):
    ranks = [own[: len(outputs)] for own in [(16, 16, 16), (64, 0, 1), (0, 0, 0), (7, 40, 8)]]
    case = LinearCase.make(LinearShape(inputs, outputs, BF16), ranks, CUDA)
    if not (plans := own_gemm_plans(case.layer, fp8)):
        pytest.skip("needs Hopper")
    for plan, size in zip(plans, OWN_GEMM_SIZES, strict=False):
        for tokens in (size // 2 + 1, size):
            outs = []
            for _ in range(3):
                torch.manual_seed(tokens)
                outs.append(case.check_own_gemm(TRITON, plan, tokens, fp8=fp8))
            assert all(torch.equal(outs[0], out) for out in outs)


def small_hosted_layer():
    shape = LayerShape(16, 4, 256, 128, BF16)
    case = Case.make(shape, [(16, "separate"), (8, "fused"), (4, "uneven")], CUDA)
    plans = PlanTable(shape, 16, 1024, CUDA)
    return case, plans, *hosted_case(case, plans, max_tokens=1024)


def assign(slots, routing):
    slots.update([slot + 1 for slot in routing.slots.tolist()], [1, 2, 3])


@pytest.mark.parametrize(
    ("tokens", "rule"),
    [(1, gemv_plan), (4, staged_plan), (100, fused_plan), (1000, fused_plan), (1000, sorted_plan)],
    ids=["gemv", "staged", "fused", "persistent", "sorted"],
)
def test_a_captured_graph_follows_swaps_and_new_batches(tokens, rule):
    case, plans, layer, slots = small_hosted_layer()
    plans._plans = [rule(PlanQuery(case.layer.shape, tokens, 16, Card.of(CUDA)))]
    x, routing = case.batch(tokens)
    assign(slots, routing)
    layer(x, routing)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, routing)
    for slot, rank, style in [(0, 3, "fused"), (2, 12, "shared"), (1, 13, "separate")]:
        case.load(slot, rank, style)
        new_x, new_routing = case.batch(tokens)
        x.copy_(new_x)
        routing.experts.copy_(new_routing.experts)
        routing.slots.copy_(new_routing.slots)
        assign(slots, routing)
        out.fill_(torch.nan)
        graph.replay()
        case.check(out, x, routing)
        assert torch.equal(out.clone(), layer(x, routing))


def test_no_sync_and_no_compilation_after_warm_up(monkeypatch):
    case, plans, layer, slots = small_hosted_layer()
    for plan in plans.distinct():
        compile_plan(plan, case.layer, case.base, slots.slots)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.module)
    )
    for tokens in (1, 2, 3, 15, 16, 17, 32, 100, 256, 777, 1024):
        x, routing = case.batch(tokens)
        adapters = [slot + 1 for slot in routing.slots.tolist()]
        torch.cuda.set_sync_debug_mode("error")
        try:
            slots.update(adapters, [1, 2, 3])
            out = layer(x, routing)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        case.check(out, x, routing)
    assert not [module for module in compiled if module.startswith("moelora")]
    # The hook does see our kernels: another rank limit needs new ones.
    other = Case.make(case.shape, [(5, "fused")], CUDA)
    compile_plan(plans[1], other.layer, other.base, slots.slots)
    assert [module for module in compiled if module.startswith("moelora")]
