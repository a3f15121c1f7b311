"""Whatever the tuner may choose computes the right thing, and the rule is among it."""

import itertools
import random

import pytest
import torch
from layer_cases import Case
from test_kernels import ACTIVATIONS, MIXED, poisoned_scratch, small_shape  # noqa: F401

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.moe.layer import LayerShape
from moelora_plugin.commands.bench.presets import PRESETS
from moelora_plugin.commands.bench.weights import workload
from moelora_plugin.tuning import plan_rule
from moelora_plugin.tuning.query import H100, Card, PlanQuery
from moelora_plugin.tuning.space import is_allowed, neighbours

PATHS = plan_rule.staged_plan, plan_rule.fused_plan, plan_rule.gemv_plan


def test_the_rule_stays_within_the_space():
    shapes = [workload.layer_shape(preset, torch.bfloat16) for preset in PRESETS.values()]
    shapes += [
        LayerShape(3, 1, 20, 10, torch.float16),
        LayerShape(512, 10, 2048, 64, torch.float16),
    ]
    cards = H100, Card(shared_bytes=99 * 1024, has_tma=False)
    for shape, bit, rank, card in itertools.product(shapes, range(16), (1, 16, 64, 512), cards):
        query = PlanQuery(shape, 1 << bit, rank, card)
        for plan in (path(query) for path in PATHS):
            assert is_allowed(plan, query), (query, plan)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_random_walk_ends_at_a_right_plan(device, path, seed):
    pick = random.Random(seed)
    shape = small_shape(device, experts=3, activation=pick.choice(list(ACTIVATIONS.values())))
    query = PlanQuery(shape, 8, 32, Card.of(device))
    plan = path(query)
    # Few steps on a GPU, where far-off tiles need more shared memory than there is.
    for _ in range(6 if device.type == "cuda" else 200):
        plan = pick.choice([one for one in neighbours(plan) if is_allowed(one, query)])
    case = Case.make(shape, MIXED, device, seed=seed)
    x, routing = case.batch(20 if path is plan_rule.fused_plan else 4, skew=1.0)
    case.check(case.run(TRITON, plan, x, routing), x, routing)


@pytest.mark.parametrize(("name", "is_large"), [("qwen3-30b-a3b", False), ("mixtral-8x7b", True)])
def test_large_experts_take_the_persistent_gemm_only_for_down(name, is_large):
    shape = workload.layer_shape(PRESETS[name], torch.bfloat16)
    plan = plan_rule.fused_plan(PlanQuery(shape, 8192, 16, H100))
    assert plan.down.persistent and plan.gate_up.persistent != is_large
