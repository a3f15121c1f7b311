"""Time one MoE layer under CUDA graphs."""

import importlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from moelora_kernels.layer import Routing
from moelora_plugin.bench import timing, workload
from moelora_plugin.bench.presets import PRESETS, SLOTS
from moelora_plugin.bench.results import LayerRow

_Batch = tuple[torch.Tensor, Routing]


def _measure(
    contenders: Any, batches: list[_Batch], repeats: int
) -> tuple[dict[str, float], float]:
    """Microseconds for each contender, and moelora's distance from stock."""
    stock, ours = (contenders.layers[name](*batches[0]).float() for name in ("stock", "moelora"))
    graphs = {
        name: timing.capture([partial(layer, *batch) for batch in batches]).replay
        for name, layer in contenders.layers.items()
    }
    times = timing.median_microseconds(graphs, repeats)
    error = float((ours - stock).norm() / stock.norm())
    return {name: round(time / len(batches), 1) for name, time in times.items()}, error


def run(
    presets: Sequence[str],
    ranks: Sequence[int],
    routings: Sequence[str],
    adapter_counts: Sequence[int],
    token_counts: Sequence[int],
    repeats: int,
    *,
    slot_count: int | None = None,
    max_rank: int | None = None,
    base_format: str = "bf16",
) -> list[LayerRow]:
    host = importlib.import_module("moelora_patches.vllm.bench.layer")
    device, bandwidth = torch.device("cuda", 0), timing.bytes_per_microsecond()
    cases = list(itertools.product(routings, adapter_counts, token_counts))
    rows = []
    progress = tqdm(total=len(presets) * len(ranks) * len(cases), desc="layer", disable=None)
    for name, rank in itertools.product(presets, ranks):
        torch.manual_seed(0)
        preset = PRESETS[name]
        shape = host.as_served(workload.layer_shape(preset, workload.DTYPE), base_format)
        base = workload.random_base(shape, device, bias=preset.gpt_oss_style)
        adapter = workload.random_adapter(shape, rank, device)
        sizes = slot_count or max(SLOTS, *adapter_counts), max(token_counts)
        contenders = host.Contenders(shape, base, adapter, *sizes, max_rank=max_rank)
        slots = contenders.token_slots.slots
        for routing, adapters, tokens in cases:
            contenders.assign(workload.token_adapters(tokens, adapters))
            batches = workload.random_batches(shape, tokens, slots, routing)
            times, error = _measure(contenders, batches, repeats)
            read = sum(workload.adapter_bytes(preset, rank, b.experts, slots) for _, b in batches)
            rows.append(
                LayerRow(
                    name,
                    rank,
                    routing,
                    adapters,
                    tokens,
                    times["base"],
                    times["stock"],
                    times["moelora"],
                    adapter_read_us=round(read / len(batches) / bandwidth, 1),
                    error=round(error, 5),
                    slots=slot_count,
                    max_rank=max_rank,
                    base=None if base_format == "bf16" else base_format,
                )
            )
            progress.update()
        del contenders, base, adapter
        torch.cuda.empty_cache()
    progress.close()
    return rows
