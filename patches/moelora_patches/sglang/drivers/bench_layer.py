"""One of SGLang's MoE layers three times over, on the same weights: base, a peer and moelora."""

from functools import partial
from types import SimpleNamespace

import torch

from moelora_kernels.moe.layer import BaseWeights, LayerShape
from moelora_patches.sglang.drivers import bare_layer
from moelora_patches.sglang.drivers.bench_peers import PEERS
from moelora_patches.sglang.layers.pooled_layers import PooledLayers
from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin.adapters.canonical import Factors
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.token_slots import TokenSlots

_NAME = "experts"


class Contenders:
    """Every slot holds its own copy of `adapter`. The peer has an entry for each of its plans."""

    def __init__(
        self,
        shape: LayerShape,
        base: BaseWeights,
        adapter: list[Factors],
        slots: int,
        max_tokens: int,
        *,
        peer: str,
        routed_scale: float,
        max_rank: int | None = None,
    ) -> None:
        device, rank = base.down.device, max_rank or adapter[0].rank
        plain, theirs, ours = (
            bare_layer.experts_on(base, shape.top_k, routed_scale) for _ in range(3)
        )
        self._peer = PEERS[peer](theirs, adapter, slots, rank, max_tokens)
        self.token_slots = TokenSlots(max_tokens, device)
        self._slot_adapters = list(range(1, slots + 1))

        config = SimpleNamespace(moe_intermediate_size=shape.width, model_type="qwen3_moe")
        model = RunningModel(torch.nn.ModuleDict({_NAME: ours}), config, shape.dtype)
        shards = {_NAME: model.experts[_NAME].shard}
        packed = pack({_NAME: adapter}, shards, shape.dtype)
        pool = Pool(shards, slots, slots * len(packed.data), shape.dtype, device)
        for slot in range(slots):
            pool.place(slot, packed)
        limits, _ = expert_rank_limits(rank, None)
        self._pooled = PooledLayers(model, pool, limits, slots, max_tokens)
        self.layers = {
            "base": partial(bare_layer.run, plain),
            **self._peer.plans,
            "moelora": partial(bare_layer.run, ours),
        }

    def assign(self, token_adapters: list[int]) -> None:
        """What each side does once for a step, and not in every layer."""
        self._pooled.assign(token_adapters, self._slot_adapters, frozenset([_NAME]))
        self.token_slots.update(token_adapters, self._slot_adapters)
        self._peer.assign(self.token_slots.slots[: len(token_adapters)])
