"""Shards of a canonical adapter, read back as the kernels read them."""

import itertools
from dataclasses import replace

import pytest
import torch

from moelora_kernels.moe.layer import LayerShape, LoraLayer
from moelora_kernels.table import Target, read_factors
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.errors import AdapterError

EXPERTS, HIDDEN, WIDTH = 4, 10, 6
EVERY_EXPERT = range(EXPERTS)
GEOMETRY = ExpertGeometry(EXPERTS, HIDDEN, WIDTH)
WHOLE = ExpertShard.whole(LayerShape(EXPERTS, 1, HIDDEN, WIDTH, torch.float32))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_factors(target, rank, experts=EVERY_EXPERT, shared=""):
    inputs, outputs = GEOMETRY.sizes(target)
    a = torch.randn(1 if "a" in shared else len(experts), rank, inputs)
    b = torch.randn(1 if "b" in shared else len(experts), outputs, rank)
    return Factors(target, experts, a, b, 1 / rank, f"experts.{target.name.lower()}")


def separate():
    return [make_factors(target, rank) for target, rank in zip(Target, (2, 3, 5), strict=True)]


def fused_gate_up(shared=""):
    gate = make_factors(Target.GATE, 3, shared=shared)
    return [gate, replace(make_factors(Target.UP, 3), a=gate.a)]


def shared_by_experts():
    return [*fused_gate_up(shared="a"), make_factors(Target.DOWN, 2, shared="b")]


def sparse():
    ups = [make_factors(Target.UP, 2, (3, 0)), make_factors(Target.UP, 4, (1,))]
    return [*ups, make_factors(Target.DOWN, 1, (2,))]


def whole_delta(all_factors, expert, target):
    """[out, in]"""
    delta = torch.zeros(GEOMETRY.sizes(target)).T
    for factors in all_factors:
        if factors.target is target and expert in factors.experts:
            products = (factors.b @ factors.a).expand(len(factors.experts), -1, -1)
            delta += factors.scale * products[factors.experts.index(expert)]
    return delta


def shard_delta(adapter, shard, expert, target):
    shape = LayerShape(shard.experts, 1, shard.hidden, shard.width, adapter.data.dtype)
    layer = LoraLayer(shape, adapter.data, adapter.table[None], 0, 0)
    a, b, scale = read_factors(layer, 0, shard.local_expert[expert], target)
    return scale * b.T @ a


def pack_layer(all_factors, shard=WHOLE, dtype=torch.float32):
    return pack({"layer": all_factors}, {"layer": shard}, dtype)


@pytest.mark.parametrize("layout", [separate, fused_gate_up, shared_by_experts, sparse])
@pytest.mark.parametrize("column_parts", [1, 3])
@pytest.mark.parametrize(
    "expert_parts",
    [[(0, 1, 2, 3)], [(0, 1), (2, 3)], [(0, 2, 3), (1,)]],
    ids=["all", "halves", "uneven"],
)
def test_shards_together_give_the_whole_delta(layout, column_parts, expert_parts):
    all_factors, width = layout(), WIDTH // column_parts
    for experts in expert_parts:
        local = {expert: place for place, expert in enumerate(experts)}
        shards = [
            ExpertShard(len(experts), HIDDEN, width, True, local, slice(start, start + width))
            for start in range(0, WIDTH, width)
        ]
        packed = [(pack_layer(all_factors, shard), shard) for shard in shards]
        for expert, target in itertools.product(experts, Target):
            parts = [shard_delta(*one, expert, target) for one in packed]
            joined = torch.cat(parts, dim=1 if target is Target.DOWN else 0)
            torch.testing.assert_close(joined, whole_delta(all_factors, expert, target))


def test_a_shard_stores_only_its_own_experts():
    half = replace(WHOLE, experts=2, local_expert={2: 0, 3: 1})
    assert 2 * pack_layer(separate(), half).nbytes == pack_layer(separate()).nbytes


def test_host_padding_is_zero(mocker):
    # Fresh memory is often zero by luck.
    mocker.patch("torch.empty", lambda size, **options: torch.full((size,), 7.0, **options))
    all_factors, padded = separate(), replace(WHOLE, hidden=16, width=8)
    adapter = pack_layer(all_factors, padded)
    for expert, target in itertools.product(EVERY_EXPERT, Target):
        delta = shard_delta(adapter, padded, expert, target)
        inputs, outputs = GEOMETRY.sizes(target)
        torch.testing.assert_close(
            delta[:outputs, :inputs], whole_delta(all_factors, expert, target)
        )
        assert not delta[outputs:].any()
        assert not delta[:, inputs:].any()


@pytest.mark.parametrize(
    ("layout", "elements"),
    [
        (fused_gate_up, EXPERTS * 3 * (HIDDEN + 2 * WIDTH)),
        (shared_by_experts, 3 * (HIDDEN + EXPERTS * 2 * WIDTH) + 2 * (EXPERTS * WIDTH + HIDDEN)),
    ],
)
def test_a_shared_factor_is_stored_once(layout, elements):
    assert len(pack_layer(layout()).data) == elements


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (float("nan"), "holds NaN or infinite"),
        (-float("inf"), "holds NaN or infinite"),
        (1e5, "too large for torch.float16.*bfloat16"),
    ],
)
def test_a_value_that_cannot_be_served_is_named(side, value, message):
    all_factors = separate()
    getattr(all_factors[1], side)[2, 1, 1] = value
    with pytest.raises(AdapterError, match=f"experts.up.lora_{side.upper()}.*{message}"):
        pack_layer(all_factors, dtype=torch.float16)


def test_bfloat16_holds_what_overflows_float16():
    all_factors = separate()
    all_factors[1].b[2, 1, 1] = 2.0**17
    assert pack_layer(all_factors, dtype=torch.bfloat16).data.max() == 2**17


def test_the_digest_follows_the_weights_and_not_the_order_of_packing():
    layers = {f"layer {index}": separate() for index in range(12)}

    def digest(**changed):
        return pack(layers | changed, dict.fromkeys(layers, WHOLE), torch.float32).digest

    assert len({digest() for _ in range(8)}) == 1
    gate, *others = layers["layer 3"]
    nudged = gate.b.clone()
    nudged[-1, -1, -1] += 1
    changes = [
        [replace(gate, b=nudged), *others],
        [replace(gate, scale=7.0), *others],
        [replace(gate, experts=(1, 0, 2, 3)), *others],
        others,
        layers["layer 4"],
    ]
    assert len({digest(), *(digest(**{"layer 3": one}) for one in changes)}) == 1 + len(changes)
