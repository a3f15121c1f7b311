"""DoRA on experts, from packing to the kernels, against weights that have it merged in."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from layer_cases import FP8_BLOCKS, Case, random_adapter, relative_error, tolerance
from test_kernels import ACTIVATIONS, FUSED, FUSED_TMA, MIXED, SORTED, STAGED, small_shape

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.moe.layer import LayerShape
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.pool import expert_gains
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.tuning.plan_rule import gain_plan
from moelora_plugin.tuning.query import Card, PlanQuery

SLOT = 1  # between plain adapters


def with_magnitudes(factors):
    rows = factors.b.shape[1]
    return replace(factors, magnitudes=[0.3 + 1.5 * torch.rand(rows) for _ in factors.experts])


def packed(case, adapter):
    return pack({"moe": adapter}, case.shards(case.shape), case.shape.dtype)


def serve(case, adapter):
    """Returns the bindings, and the host's layer as they see it."""
    case.pool.release(0)  # for room
    case.adapters = {slot: one for slot, one in case.adapters.items() if slot} | {SLOT: adapter}
    case.pool.place(SLOT, packed(case, adapter))
    layer = SimpleNamespace(shape=case.shape, base_weights=case.fp8_base or case.base)
    layer.bind, layer.sum_over_width = lambda _: None, lambda squares: squares
    bindings = Bindings(case.pool, TokenSlots(16, case.device), TRITON)
    bindings.bind_experts("moe", layer, expert_rank_limits(32, None)[0])
    bindings.admit_dora("moe", layer, in_every_batch=False)
    bindings.derive([SLOT])
    return bindings, layer


def dora(case, style="separate"):
    return [with_magnitudes(one) for one in random_adapter(case.shape, 5, style, case.shape.dtype)]


def check(case, plan=STAGED, kernel_sets=(TORCH,)):
    x, routing = case.batch(14, padding=1)
    for kernels in kernel_sets:
        case.check(case.run(kernels, plan, x, routing, has_gains=True), x, routing)
    without = case.run(TORCH, plan, x, routing)
    assert relative_error(without, case.reference(x, routing)) > 5 * tolerance(x.dtype)


@pytest.mark.parametrize(
    ("plan", "activation", "style"),
    [
        (STAGED, "silu", "uneven"),
        (SORTED, "silu", "fused"),
        (STAGED, "gpt_oss", "separate"),
        (SORTED, "relu2_ungated", "uneven"),
        (FUSED, "silu", "uneven"),
        (FUSED_TMA, "gpt_oss", "fused"),
        (FUSED, "relu2_ungated", "separate"),
    ],
)
def test_beside_plain_adapters(device, plan, activation, style):
    case = Case.make(small_shape(device, activation=ACTIVATIONS[activation]), MIXED, device)
    serve(case, dora(case, style))
    check(case, plan, (TRITON, TORCH))


@pytest.mark.parametrize("block", FP8_BLOCKS)
def test_gains_come_from_the_dequantised_weights(device, block, monkeypatch):
    kind = "fp8" if block in ("tensor", "channel") else "fp8_block"
    case = Case.make(small_shape(device, weights=kind), MIXED, device).in_fp8(FP8_BLOCKS[block])
    monkeypatch.setattr(expert_gains, "_CHUNK_ELEMENTS", 2 * case.base.gate_up[0].numel())
    serve(case, dora(case))
    check(replace(case, fp8_base=None))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 1000])
def test_each_size_of_tile_at_a_real_size(tokens):
    shape, device = LayerShape(16, 4, 2048, 768, torch.bfloat16), torch.device("cuda", 0)
    case = Case.make(shape, MIXED, device)
    serve(case, dora(case))
    plan = gain_plan(PlanQuery(shape, 1 << (tokens - 1).bit_length(), 32, Card.of(device)))
    x, routing = case.batch(tokens + 2)
    case.check(case.run(TRITON, plan, x, routing, has_gains=True), x, routing)


def test_equal_factors_keep_their_own_gains_and_negative_scales_get_none(device):
    """An expert that no token reached in training has a B of zeros."""
    case = Case.make(small_shape(device), MIXED, device)
    case.adapters[2] = [replace(one, scale=-one.scale) for one in case.adapters[2]]
    case.pool.release(2)
    case.pool.place(2, packed(case, case.adapters[2]))
    serve(case, [replace(one, b=one.b * 0) for one in dora(case)])
    check(case, STAGED, (TRITON, TORCH))


def test_gains_follow_the_base_weights_and_outlast_an_eviction(device):
    case = Case.make(small_shape(device), MIXED, device)
    bindings, _ = serve(case, dora(case))
    case.base.gate_up.mul_(3)
    case.base.down.copy_(case.base.down.roll(1, 0))
    bindings.forget_derived()
    bindings.derive([SLOT])
    adapter = case.pool.adapter_in(SLOT)
    case.pool.release(SLOT)
    case.pool.place(SLOT, adapter)
    check(case)


def test_magnitudes_are_part_of_an_adapters_identity(device):
    case = Case.make(small_shape(device), MIXED, device)
    first = dora(case)
    second = [*first[:-1], with_magnitudes(first[-1])]
    digests = [packed(case, adapter).digest for adapter in (first, first, second)]
    assert digests[0] == digests[1] != digests[2]
