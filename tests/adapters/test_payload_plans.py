"""A plan made from one payload packs the next as a whole reading would, or leaves it to that."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from reading_back import Loaded, Model
from trainers import TRAINERS, Base, trained_by

from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.scheduling import payload_plans
from moelora_plugin.scheduling.tensor_payload import TensorPayload

BASE = Base()
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def readings(monkeypatch):
    calls = []

    def counted(*given, **named):
        calls.append(1)
        return read_adapter(*given, **named)

    monkeypatch.setattr(payload_plans, "read_adapter", counted)
    return calls


@pytest.fixture
def pack(device):
    model, check = Model(BASE), partial(check_ranks, max_rank=64, max_expert_rank=None)
    linear = {"layers.0.self_attn.q_proj": LinearShard.whole(BASE.hidden, 16, torch.float32)}
    plans = payload_plans.PayloadPlans(model, model.shards | linear, torch.float32, check)

    def packed(saved):
        tensors = {key: one.to(device) for key, one in saved.tensors.items()}
        payload = TensorPayload(tensors, saved.config)
        return (plans.pack(payload.header, payload.size, device, payload.whole) or [None])[-1]

    return packed


def assert_holds(packed, saved):
    loaded = Loaded(BASE, saved)
    expected = loaded.deltas()
    loaded.packed = replace(packed, data=packed.data.cpu())
    loaded.assert_deltas(expected)


def in_no_order(tensors):
    return dict(random.Random(0).sample(list(tensors.items()), len(tensors)))


@pytest.mark.parametrize("order", [dict, in_no_order])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_step_has_its_own_values_after_one_reading(pack, readings, trainer, order):
    _, saved = trained_by(trainer, BASE)
    torch.manual_seed(0)
    keys = order(saved.tensors)
    draws = [{key: torch.randn_like(one) for key, one in keys.items()} for _ in range(3)]
    steps = [SimpleNamespace(config=saved.config, tensors=tensors) for tensors in draws]
    packed = [pack(step) for step in steps]
    for one, step in zip(packed, steps, strict=True):
        assert_holds(one, step)
    assert len(readings) == 1 and len({one.digest for one in packed}) == 3


def test_another_alpha_takes_another_plan(pack):
    _, saved = trained_by("peft_per_expert", BASE)
    first = pack(saved)
    saved.config["lora_alpha"] *= 2
    saved.config["alpha_pattern"] = {}
    assert not torch.equal(pack(saved).table, first.table)


def test_a_linear_layer_is_packed_too(pack):
    _, saved = trained_by("peft_per_expert", BASE)
    rank = saved.config["r"]
    for _ in range(2):
        a, b = torch.randn(rank, BASE.hidden), torch.randn(16, rank)
        saved.tensors |= {f"{Q}.lora_A.weight": a, f"{Q}.lora_B.weight": b}
        packed = pack(saved)
        a_at, b_at, *_ = packed.table[BASE.layers * BASE.experts, 0].tolist()
        assert torch.equal(packed.data[a_at:][: a.numel()].cpu(), a.flatten())
        assert torch.equal(packed.data[b_at:][: b.numel()].cpu(), b.T.flatten())


def test_a_nan_in_a_later_step_is_left_to_the_usual_reading(pack):
    _, saved = trained_by("peft_per_expert", BASE)
    assert_holds(pack(saved), saved)
    saved.tensors[max(saved.tensors)] = saved.tensors[max(saved.tensors)] * torch.nan
    assert pack(saved) is None


def with_a_key_twice(tensors):
    return tensors | {f"module.{min(tensors)}": tensors[min(tensors)]}


def with_a_copy_of_the_embedding(tensors):
    return tensors | {"base_model.model.model.embed_tokens.weight": Model(BASE).embedding}


def without_a_factor(tensors):
    return {key: one for key, one in tensors.items() if key != min(tensors)}


@pytest.mark.parametrize(
    "change", [with_a_key_twice, with_a_copy_of_the_embedding, without_a_factor]
)
def test_what_needs_values_or_has_a_fault_is_left_to_the_usual_reading(pack, readings, change):
    _, saved = trained_by("peft_per_expert", BASE)
    saved.tensors = change(saved.tensors)
    assert pack(saved) is pack(saved) is None and len(readings) == 1
