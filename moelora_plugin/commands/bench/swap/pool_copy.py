"""Time a packed adapter's way into the pool, against one plain copy from pinned memory."""

import statistics
import time
from collections.abc import Callable

import torch

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.interface import Shards
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.adapters.shards.packing import PackedAdapter, pack
from moelora_plugin.commands.bench.presets import Model, Preset
from moelora_plugin.commands.bench.swap.plan import RANK
from moelora_plugin.commands.bench.swap.results import PoolCopy
from moelora_plugin.commands.bench.weights.workload import DTYPE, layer_shape, random_adapter
from moelora_plugin.pool.arena import Pool

_REPEATS = 15


def _standard_adapter(model: Model, pin_memory: bool) -> tuple[Shards, PackedAdapter]:
    preset = model.preset
    shape = layer_shape(Preset(preset.experts, preset.top_k, preset.hidden, preset.width), DTYPE)
    factors = random_adapter(shape, RANK, torch.device("cpu"))
    shards: dict[str, ExpertShard | LinearShard] = {}
    experts, linears = {}, {}
    for layer in range(model.layers):
        shards[f"{layer}.experts"], experts[f"{layer}.experts"] = ExpertShard.whole(shape), factors
        for projection, (inputs, outputs) in model.attention_sizes.items():
            name = f"{layer}.{projection}"
            shards[name] = LinearShard.whole(inputs, outputs, DTYPE)
            linears[name] = LinearFactors(
                torch.rand(RANK, inputs), torch.rand(outputs, RANK), 1, name
            )
    return shards, pack(experts, shards, DTYPE, linears=linears, pin_memory=pin_memory)


def measure(model: Model, device: torch.device) -> PoolCopy:
    """By the host's clock, which also counts what `place` does before the copy starts."""
    is_on_gpu = device.type == "cuda"
    shards, packed = _standard_adapter(model, is_on_gpu)
    pool = Pool(shards, 1, len(packed.data), DTYPE, device)
    pinned = torch.zeros(len(packed.data), dtype=DTYPE, pin_memory=is_on_gpu)
    synchronise = torch.get_device_module(device).synchronize

    def place() -> None:
        pool.place(0, packed, background=True)
        while not pool.is_ready(0):
            pass

    def milliseconds(copy: Callable[[], object]) -> float:
        pool.release(0)
        synchronise()
        start = time.perf_counter()
        copy()
        synchronise()
        return 1e3 * (time.perf_counter() - start)

    copies = place, lambda: pool.arena.copy_(pinned, non_blocking=True)
    turns = [[milliseconds(copy) for copy in copies] for _ in range(_REPEATS)]
    ours, plain = (round(statistics.median(times), 4) for times in zip(*turns, strict=True))
    return PoolCopy(packed.nbytes, ours, plain)
