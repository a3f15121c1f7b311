"""Each of four ranks' shards of a layer, run in turn and summed, against the whole layer."""

from dataclasses import replace

import pytest
import torch
from layer_cases import Case

from moelora_kernels.kernel_set import TRITON
from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, BaseWeights, LayerShape
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.pool.arena import Pool
from moelora_plugin.tuning.plans import PlanTable

RANKS = 4
ADAPTERS = [(16, "fused"), (3, "separate"), (8, "shared"), (5, "uneven")]


def rank_of(whole, experts, columns, width):
    """A case that holds these experts and columns, padded to `width`."""
    shape = replace(whole.shape, experts=len(experts), width=width)
    gate_up = whole.base.gate_up.new_zeros((len(experts), 2 * width, shape.hidden))
    down = whole.base.down.new_zeros((len(experts), shape.hidden, width))
    own_down = whole.base.down[experts][..., columns]
    down[..., : own_down.shape[2]] = own_down
    for part, source in zip(
        shape.activation.split(gate_up, 1),
        shape.activation.split(whole.base.gate_up[experts], 1),
        strict=True,
    ):
        part[:, : own_down.shape[2]] = source[:, columns]

    local = {expert: place for place, expert in enumerate(experts)}
    shards = {"moe": ExpertShard(len(experts), shape.hidden, width, True, local, columns)}
    pool = Pool(shards, len(ADAPTERS), len(whole.pool.arena), shape.dtype, whole.device)
    for slot, adapter in whole.adapters.items():
        pool.place(slot, pack({"moe": adapter}, shards, shape.dtype))
    layer = replace(whole.layer, shape=shape, arena=pool.arena, table=pool.tables["moe"])
    return Case(shape, BaseWeights(gate_up, down), {}, pool, layer, whole.device)


@pytest.mark.parametrize(
    ("layout", "activation"),
    [
        ("tensor", Activation()),
        ("tensor, padded", GPT_OSS_SWIGLU),
        ("experts, linear", GPT_OSS_SWIGLU),
        ("experts, round robin", Activation()),
    ],
)
@pytest.mark.slow
def test_the_shards_add_up_to_the_layer(device, layout, activation):
    is_gpu = device.type == "cuda"
    sizes = (32, 4, 2048, 1408, torch.bfloat16) if is_gpu else (8, 2, 32, 64, torch.float16)
    whole = Case.make(LayerShape(*sizes, activation), ADAPTERS, device)
    count, width, ranks = whole.shape.experts, whole.shape.width, []
    for rank in range(RANKS):
        experts = list(range(count))
        if layout.startswith("tensor"):  # as when the host gives each rank whole blocks
            stride = width // RANKS + 8 * layout.endswith("padded")
            columns = slice(rank * stride, (rank + 1) * stride)
        else:
            stride, columns = width, slice(None)
            linear = experts[rank * count // RANKS : (rank + 1) * count // RANKS]
            experts = linear if layout.endswith("linear") else experts[rank::RANKS]
        places = torch.full((count,), -1, dtype=torch.int32)
        places[experts] = torch.arange(len(experts), dtype=torch.int32)
        ranks.append((rank_of(whole, experts, columns, stride), places.to(device)))

    for tokens in (2, 61, 2048) if is_gpu else (2, 20):
        x, routing = whole.batch(tokens)
        plan = PlanTable(ranks[0][0].shape, whole.layer.max_down_rank, tokens, device)[tokens]
        total = sum(
            case.run(TRITON, plan, x, replace(routing, experts=places[routing.experts])).float()
            for case, places in ranks
        )
        whole.check(total, x, routing)
