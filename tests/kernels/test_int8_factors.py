"""Experts' factors in 8 bits, from packing to the kernels, against the adapter as it was saved."""

import random
from dataclasses import replace

import pytest
import torch
from layer_cases import FP8_BLOCKS, Case, random_adapter, relative_error, tolerance
from test_kernels import FUSED, MIXED, STAGED, each_path, small_shape

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.moe.layer import LayerShape
from moelora_kernels.table import Target, read_factors
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.adapters.shards.packing import largest_adapter, pack
from moelora_plugin.errors import AdapterError

MOST_ERROR = 0.03  # of the adapter's effect


def packed(shape, adapter):
    return pack({"moe": adapter}, Case.shards(shape), shape.dtype)


def put(case, slot, adapter):
    case.adapters[slot] = adapter
    case.pool.release(slot)
    case.pool.place(slot, packed(case.shape, adapter))


def check_rounded(case, plan, tokens):
    x, routing = case.batch(tokens, padding=1)
    expected = case.reference(x, routing)
    effect = (expected - case.reference(x, routing, adapted=False)).norm()
    ours, twin = (case.run(kernels, plan, x, routing).float() for kernels in (TRITON, TORCH))
    assert relative_error(ours, twin) < tolerance(x.dtype)
    assert (ours - expected).norm() < MOST_ERROR * effect


@each_path
@pytest.mark.parametrize("sizes", [(80, 48), (37, 21)], ids=["aligned", "odd"])
def test_ranks_and_layouts_in_one_batch(device, plan, sizes):
    shape = small_shape(device, hidden=sizes[0], width=sizes[1], int8_factors=True)
    check_rounded(Case.make(shape, MIXED, device), plan, 9)


@each_path
def test_ranks_of_very_different_sizes(device, plan):
    """One scale for a matrix would lose the small ranks, and float16 would lose a small B."""
    case = Case.make(small_shape(device, int8_factors=True), [(8, "separate")], device)
    sizes = torch.logspace(0, -4.5, 8)
    put(
        case,
        0,
        [
            replace(f, a=f.a.float() / sizes[:, None], b=f.b.float() * sizes)
            for f in case.adapters[0]
        ],
    )
    check_rounded(case, plan, 5)


def test_fp8_weights(device):
    shape = small_shape(device, experts=3, hidden=80, width=64, int8_factors=True)
    case = Case.make(shape, MIXED, device).in_fp8(FP8_BLOCKS["block"])
    x, routing = case.batch(8)
    case.check(case.run(TRITON, FUSED, x, routing), x, routing)


def test_a_move_in_the_pool_keeps_the_scales(device):
    case = Case.make(small_shape(device, int8_factors=True), MIXED, device)
    case.pool.release(0)
    del case.adapters[0]
    case.pool._open_gap(case.pool.free_elements)
    check_rounded(case, STAGED, 9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("seed", range(6))
def test_each_value_is_within_a_step_of_its_rank(seed, dtype):
    pick = random.Random(seed)
    sizes = pick.randint(1, 5), 1, pick.randint(30, 70), pick.randint(30, 70)
    shape, rank = LayerShape(*sizes, dtype, int8_factors=True), pick.randint(1, 20)
    style = pick.choice(["separate", "fused", "shared", "uneven"])
    case = Case.make(shape, [(rank, style)], torch.device("cpu"), seed=seed)
    limits, _ = expert_rank_limits(rank, rank)
    assert len(case.pool.adapter_in(0).data) <= largest_adapter(Case.shards(shape), limits)
    for factors in case.adapters[0]:
        for at, expert in enumerate(factors.experts):
            a, b, _ = read_factors(case.layer, 0, expert, factors.target)
            for held, saved in (
                (a, factors.a[at % len(factors.a)]),
                (b, factors.b[at % len(factors.b)].T),
            ):
                step = saved.float().abs().amax(1, keepdim=True) / 127
                assert ((held - saved).abs() <= 0.51 * step).all()


def test_half_the_bytes_and_copies_stored_once():
    exact = LayerShape(8, 1, 512, 256, torch.bfloat16)
    shape = replace(exact, int8_factors=True)
    for style in ("separate", "fused", "shared"):
        adapter = random_adapter(shape, 16, style, shape.dtype)
        size = packed(shape, adapter).nbytes
        assert 0.5 < size / packed(exact, adapter).nbytes < 0.505
        copied = [replace(f, a=f.a.expand(8, -1, -1).clone()) for f in adapter]
        assert packed(shape, copied).nbytes == size
    assert packed(shape, adapter).digest == packed(shape, adapter).digest
    assert packed(shape, adapter).digest != packed(exact, adapter).digest


def test_an_untrained_b_adds_nothing(device):
    case = Case.make(small_shape(device, int8_factors=True), [(4, "separate")], device)
    put(case, 0, [replace(one, b=one.b * 0) for one in case.adapters[0]])
    x, routing = case.batch(4)
    base = case.reference(x, routing, adapted=False)
    assert relative_error(case.run(TRITON, FUSED, x, routing), base) < tolerance(x.dtype)


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "NaN"), (1e6, "too large")])
def test_values_that_are_not_finite_are_refused(value, words):
    shape = LayerShape(4, 1, 32, 16, torch.float16, int8_factors=True)
    adapter = random_adapter(shape, 4, "separate", torch.float32)
    adapter[Target.DOWN].b[2, 3, 1] = value
    with pytest.raises(AdapterError, match=f"lora_B.*{words}"):
        packed(shape, adapter)


def test_dora_is_refused():
    shape = LayerShape(2, 1, 32, 16, torch.float16, int8_factors=True)
    gate, *_ = random_adapter(shape, 4, "separate", shape.dtype)
    with pytest.raises(AdapterError, match=r"DoRA.*MOELORA_EXPERT_BITS"):
        packed(shape, [replace(gate, magnitudes=[torch.ones(16)] * 2)])
