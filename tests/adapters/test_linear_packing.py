"""Linear layers' factors in a packed adapter: their room, their alignment and their refusals."""

from dataclasses import replace

import pytest
import torch

from moelora_kernels.table import A_WORD, B_WORD, RANK_WORD, Target, entry_factors
from moelora_plugin.adapters.canonical import ExpertGeometry, Extras, Factors, LinearFactors
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice
from moelora_plugin.adapters.shards.packing import largest_adapter, pack
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.arena import Pool

INPUTS, DTYPE = 24, torch.float16


def merged(sizes, *parts):
    return LinearShard(range(INPUTS), tuple(Slice(n, range(n)) for n in sizes), parts, DTYPE)


def factors(rank=3, scale=0.5, **outputs):
    return {
        name: LinearFactors(torch.randn(rank, INPUTS), torch.randn(size, rank), scale, name)
        for name, size in outputs.items()
    }


def test_a_factor_trained_whole_stores_its_a_once():
    packed = pack({}, {"qkv": merged([16, 8, 8], "q", "k", "v")}, DTYPE, linears=factors(qkv=32))
    assert len(packed.data) == 3 * (INPUTS + 32)
    assert packed.table[0, :, RANK_WORD].tolist() == [3, 3, 3]


def test_odd_sizes_misalign_no_other_layer_and_no_other_adapter():
    shards = {
        "moe": ExpertShard.whole(ExpertGeometry(2, 5, 3)),
        "gate": LinearShard.whole(INPUTS, 1, DTYPE),
        "qkv": merged([16, 8, 8], "q", "k", "v"),
    }
    linears, experts = factors(gate=1, q=16, k=8, v=8), []
    for target in Target:
        inputs, outputs = ExpertGeometry(2, 5, 3).sizes(target)
        a, b = torch.randn(2, 3, inputs), torch.randn(2, outputs, 3)
        experts.append(Factors(target, range(2), a, b, 1.0, target.name))
    linears = {n: replace(f, extras=Extras(bias=f.b[:, 0])) for n, f in linears.items()}
    packed = pack({"moe": experts}, shards, DTYPE, linears=linears)
    assert len(packed.data) == largest_adapter(shards, RankLimits(3, 3), 3)

    pool = Pool(shards, 2, 2 * len(packed.data), DTYPE, torch.device("cpu"))
    for slot in range(2):
        pool.place(slot, packed)
        assert not (pool.tables["qkv"][slot, ..., [A_WORD, B_WORD]] % 8).any()
        for name, entry in zip("qkv", pool.tables["qkv"][slot, 0], strict=True):
            a, b, scale = entry_factors(pool.arena, entry, INPUTS, len(linears[name].b))
            assert torch.equal(a, linears[name].a.half().float())
            assert torch.equal(b.T, linears[name].b.half().float())
            assert scale == 0.5


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"layer": 40, "b": 8}, "'layer' and 'b' adapt the same weight"),
        ({"a": 12}, r"\{'a': 12\} do not line up .* \[8, 8, 8, 8, 8\]"),
        ({"a": 8, "b": 8, "c": 8}, "do not line up"),
        ({"b": 16}, "exactly one way"),
    ],
    ids=["whole and part", "inside a slice", "slices left over", "two ways"],
)
def test_parts_that_do_not_fit_are_refused(outputs, message):
    with pytest.raises(AdapterError, match=message):
        pack({}, {"layer": merged([8] * 5, "a", "b", "c")}, DTYPE, linears=factors(**outputs))


@pytest.mark.parametrize(
    ("side", "value", "scale", "message"),
    [
        ("a", torch.nan, 1, "'o.lora_A' holds NaN"),
        ("b", 1e6, 1, "'o.lora_B' has values too large"),
        ("b", 1, 1e6, "'o, scaled by lora_alpha' has values too large"),
    ],
)
def test_a_value_that_cannot_be_served_is_named(side, value, scale, message):
    linears = factors(scale=scale, o=8)
    getattr(linears["o"], side)[-1, -1] = value
    with pytest.raises(AdapterError, match=message):
        pack({}, {"o": LinearShard.whole(INPUTS, 8, DTYPE)}, DTYPE, linears=linears)
