"""The linear kernels, in Triton and in torch, against a float32 reference."""

import random
from dataclasses import replace

import pytest
import torch
from linear_kernel_cases import LinearCase
from test_kernels import poisoned_scratch, small_shape  # noqa: F401

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_kernels.launch.tiles import BaseTile, ExpandTile, LinearPlan, ShrinkTile
from moelora_kernels.linear.layer import LinearShape

SPLIT = LinearPlan(ShrinkTile(1, 2, 16, rows=16), 4, ExpandTile(16, 32), overlap=True)
WHOLE = LinearPlan(ShrinkTile(4, 1, 32, rows=32), 1, ExpandTile(16, 64), overlap=False)
QKV_RANKS = [(8, 8, 8), (0, 0, 0), (20, 0, 3), (0, 1, 0), (16, 33, 16)]

each_plan = pytest.mark.parametrize("plan", [SPLIT, WHOLE], ids=["split", "whole"])


def check_both(case, plan, tokens):
    x, base = case.batch(tokens)
    for kernels in (TRITON, TORCH):
        case.check(case.add_to(base.clone(), kernels, plan, x), x, base)


def qkv(device, dtype=None):
    return LinearShape(72, (80, 24, 24), dtype or small_shape(device).dtype)


@each_plan
@pytest.mark.parametrize("tokens", [1, 7, 120])
def test_slices_with_their_own_ranks(device, plan, tokens):
    check_both(LinearCase.make(qkv(device), QKV_RANKS, device), plan, tokens)


@pytest.mark.parametrize("seed", range(4))
def test_the_layers_own_gemm_in_the_shrinks_launch(device, seed):
    pick, fp8 = random.Random(seed), seed % 2
    inputs, first = (256, 208) if fp8 else (pick.randint(17, 90), pick.randint(9, 90))
    shape = LinearShape(inputs, (first, 24, 24), small_shape(device).dtype)
    plan = replace(
        SPLIT, overlap=False, base=BaseTile(16, 64 if fp8 else 32, 128 if fp8 else 32, 3)
    )
    case = LinearCase.make(shape, QKV_RANKS, device)
    for kernels in (TRITON, TORCH):
        case.check_own_gemm(kernels, plan, pick.randint(1, 40), fp8=fp8, has_bias=seed < 2)


@each_plan
def test_ranks_1_to_256_in_one_batch(device, plan):
    shape = LinearShape(40, (48,), small_shape(device).dtype)
    check_both(LinearCase.make(shape, [(1,), (256,), (65,)], device), plan, 6)


def test_float32_and_an_adapter_dtype_of_its_own(device):
    check_both(LinearCase.make(qkv(device, torch.float32), QKV_RANKS, device), SPLIT, 6)
    other = torch.float16 if device.type == "cuda" else torch.bfloat16
    check_both(LinearCase.make(qkv(device), QKV_RANKS, device, lora_dtype=other), SPLIT, 6)


@each_plan
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(device, plan, seed):
    pick = random.Random(seed)
    outputs = tuple(pick.randint(1, 70) for _ in range(1 + 2 * seed))
    shape = LinearShape(pick.randint(3, 90), outputs, small_shape(device).dtype)
    ranks = [[pick.randint(slot == 0, 24) for _ in outputs] for slot in range(3)]
    check_both(LinearCase.make(shape, ranks, device, seed=seed), plan, pick.randint(1, 9))


@pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
def test_windows_of_wider_rows_and_fewer_rows_than_the_batch(device, kernels):
    case = LinearCase.make(qkv(device), QKV_RANKS, device)
    x, base = (torch.nn.functional.pad(one, (8, 16), value=3.0) for one in case.batch(40))
    out, window = base.clone(), (slice(5), slice(8, -16))
    case.check(case.add_to(out[window], kernels, SPLIT, x[window]), x[window], base[window])
    out[window] = base[window]
    assert torch.equal(out, base)


@pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
def test_ranks_that_each_take_a_share_of_the_batch(device, kernels):
    case = LinearCase.make(qkv(device), QKV_RANKS[:3], device)
    x, base = case.batch(100)
    padded_x, out = (torch.nn.functional.pad(one, (0, 0, 0, 2)) for one in (x, base))
    for rank, (own_x, own_out) in enumerate(zip(padded_x.chunk(3), out.chunk(3), strict=True)):
        case.token_slots.groups = replace(case.token_slots.groups, share=(rank, 3))
        case.add_to(own_out, kernels, SPLIT, own_x)
    case.check(out[:100], x, base)


@pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
def test_a_batch_of_base_tokens_after_one_with_adapters(device, kernels):
    case = LinearCase.make(qkv(device), QKV_RANKS, device)
    x, base = case.batch(6)
    assert not torch.equal(case.add_to(base.clone(), kernels, SPLIT, x), base)
    case.token_slots.update([0] * 6, range(1, 6))
    assert torch.equal(case.add_to(base.clone(), kernels, SPLIT, x), base)
