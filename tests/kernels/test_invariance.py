"""Under batch invariance, a token's bits depend on neither its batch nor its slot."""

from dataclasses import replace

import pytest
import torch
from layer_cases import Case
from linear_kernel_cases import LinearCase

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.linear.layer import LinearShape
from moelora_kernels.moe.layer import LayerShape, Routing
from moelora_plugin.tuning.linear_rule import invariant_plans
from moelora_plugin.tuning.plans import PlanTable

ADAPTERS = [(8, "separate"), (40, "fused"), (3, "shared"), (33, "uneven"), (40, "fused")]


def sizes(device):
    return (8, 100, 2000) if device.type == "cuda" else (24,)


def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def differing_outputs(device, weights, is_invariant):
    shape = LayerShape(4, 2, 256, 128, dtype(device), weights=weights)
    case = Case.make(shape, ADAPTERS, device)
    if shape.is_fp8:
        case = case.in_fp8((128, 128))
    case.layer.table[4] = case.layer.table[1]  # one adapter in two slots
    case.adapters[4] = case.adapters[1]
    plans, differing = PlanTable(shape, 40, 2048, device, is_invariant=is_invariant), 0
    for tokens in sizes(device):
        x, routing = case.batch(tokens)
        together = case.run(TRITON, plans[tokens], x, routing)
        if device.type == "cuda" or not shape.is_fp8:  # the interpreter rounds FP8 badly
            case.check(together, x, routing)
        for slot, moved in ((-1, -1), (1, 4), (3, 3)):
            own = (routing.slots == slot).nonzero()[-1]
            alone = Routing(
                routing.experts[own], routing.weights[own], routing.slots[own] * 0 + moved
            )
            differing += int((case.run(TRITON, plans[1], x[own], alone) != together[own]).sum())
    return differing


@pytest.mark.parametrize("weights", ["plain", "fp8_block"])
@pytest.mark.slow
def test_experts(device, weights):
    assert differing_outputs(device, weights, is_invariant=True) == 0


def test_the_usual_plans_differ(device):
    assert differing_outputs(device, "plain", is_invariant=False) > 0


@pytest.mark.parametrize("changes", [{"weights": "packed"}, {"dtype": torch.float32}])
def test_one_plan_around_the_hosts_gemms(changes):
    shape = replace(LayerShape(128, 8, 2048, 768, torch.bfloat16), **changes)
    plans = PlanTable(shape, 64, 8192, torch.device("cpu"), is_invariant=True).distinct()
    assert len({repr(vars(plan) | {"sort_block": 0}) for plan in plans}) == 1


def test_linear_layers(device):
    shape = LinearShape(1024, (96, 32), dtype(device))
    case = LinearCase.make(shape, [(40, 8), (3, 0)], device, max_tokens=2048)
    plans = invariant_plans(case.layer)
    for tokens, plan in zip(sizes(device), plans[::-1], strict=False):
        x, base = case.batch(tokens)
        together = case.add_to(base.clone(), TRITON, plan, x)
        case.check(together, x, base)
        own = (case.token_slots.slots[:tokens] == 0).nonzero()[-1]
        case.token_slots.update([1], [1, 2])
        assert torch.equal(case.add_to(base[own], TRITON, plans[0], x[own]), together[own])
