"""An adapter that is packed on its tensors' device holds what `pack` would give it."""

import weakref
from dataclasses import replace

import pytest
import torch
from test_packing import (
    EXPERTS,
    WHOLE,
    fused_gate_up,
    make_factors,
    seeded,  # noqa: F401
    separate,
    shared_by_experts,
    sparse,
)

from moelora_kernels.table import A_WORD, B_WORD, RANK_WORD, SCALE_WORD, Target
from moelora_plugin.adapters.canonical import Extras, LinearFactors
from moelora_plugin.adapters.shards.interface import Weights
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.adapters.shards.staging import move_to_cpu, stage
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.loader import Loader

DTYPE = torch.float16
PART = replace(WHOLE, experts=2, hidden=16, width=4, local_expert={3: 0, 1: 1}, columns=slice(3, 6))
QKV = LinearShard(range(2, 9), (Slice(6, range(3)), Slice(4, [3, 0])), ("q", "k"), DTYPE)


def linear(outputs, **options):
    return LinearFactors(torch.randn(3, 9), torch.randn(outputs, 3), 0.5, "linear", **options)


def on(device, weights):
    copies = {}

    def moved(factors):
        a, b = (copies.setdefault(id(one), one.to(device)) for one in (factors.a, factors.b))
        return replace(factors, a=a, b=b)

    experts = {name: list(map(moved, layer)) for name, layer in weights.experts.items()}
    return Weights(experts, {name: moved(one) for name, one in weights.linears.items()})


def contents(data, table, shard):
    """Each entry's rank, scale, A and B."""
    lengths = [(shard.hidden, shard.width)] * 2 + [(shard.width, shard.hidden)]
    lengths = lengths * shard.experts + [(len(QKV.columns), size) for size in QKV.shape.outputs]
    found = []
    for words, sizes in zip(table.flatten(0, 1).tolist(), lengths, strict=False):
        rank, starts = words[RANK_WORD], (words[A_WORD], words[B_WORD])
        factors = [data[at : at + rank * n].tolist() for at, n in zip(starts, sizes, strict=True)]
        found.append((rank, words[SCALE_WORD], factors))
    return found


@pytest.mark.parametrize("shard", [WHOLE, PART], ids=["whole", "part"])
@pytest.mark.parametrize("layer", [separate, fused_gate_up, shared_by_experts, sparse])
@pytest.mark.parametrize("linears", [{"qk": 10}, {"q": 6, "k": 4}], ids=["merged", "apart"])
def test_it_holds_the_same_factors_in_the_same_room(device, shard, layer, linears):
    weights = Weights({"moe": layer()}, {name: linear(size) for name, size in linears.items()})
    shards = {"moe": shard, "qk": QKV}
    packed = pack(weights.experts, shards, DTYPE, linears=weights.linears)
    staged = stage(on(device, weights), shards, DTYPE, device)
    expected = contents(packed.data, packed.table, shard)
    assert staged.nbytes == packed.nbytes and staged.data.device.type == device.type

    pool = Pool(shards, 2, 2 * len(staged.data), DTYPE, device)
    pool.place(0, staged)
    on_device = weakref.ref(staged.data.untyped_storage())
    move_to_cpu(weakref.ref(staged))
    assert staged.data.is_cpu and not staged.is_staged and on_device() is None
    pool.place(1, staged)
    for slot in range(2):
        table = torch.cat([one[slot] for one in pool.tables.values()])
        assert contents(pool.arena, table, shard) == expected


def test_no_two_share_a_digest(device):
    weights = on(device, Weights({"moe": separate()}))
    first = stage(weights, {"moe": WHOLE}, DTYPE, device)
    weights.experts["moe"][0].a[-1, -1, -1] += 1
    assert stage(weights, {"moe": WHOLE}, DTYPE, device).digest != first.digest


def test_zeros_and_equal_layers_are_not_taken_for_copies(device):
    layer = [replace(one, b=torch.zeros_like(one.b)) for one in separate()]
    weights = on(device, Weights({"first": layer, "second": layer}))
    assert stage(weights, {"first": WHOLE, "second": WHOLE}, DTYPE, device)


def with_value(value):
    layer = separate()
    layer[-1].b[-1, -1, -1] = value
    return Weights({"moe": layer})


def with_copies():
    up = make_factors(Target.UP, 2)
    return Weights({"moe": [replace(up, a=up.a[:1].repeat(EXPERTS, 1, 1))]})


@pytest.mark.parametrize(
    "weights",
    [
        with_value(torch.nan),
        with_value(1e9),
        with_copies(),
        Weights(linears={"q": linear(6, extras=Extras(bias=torch.ones(6)))}),
    ],
    ids=["nan", "overflow", "copies", "bias"],
)
def test_it_leaves_to_pack_what_needs_a_look_at_the_values(device, weights):
    assert stage(on(device, weights), {"moe": WHOLE, "qk": QKV}, DTYPE, device) is None


def test_deferred_work_comes_before_later_drops_and_survives_a_failure(caplog):
    def fail():
        raise OSError("no memory")

    loader, done, references = Loader(None), [], [object()]
    loader.defer(fail)
    loader.defer(lambda: done.append(len(references)))
    loader.dispose_of(references)
    assert loader.has_deferred
    loader.finish_deferred()
    assert done == [1] and not loader.has_deferred and "second copy on the GPU" in caplog.text
