"""Time one MoE layer under CUDA graphs."""

import gc
import importlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from moelora_kernels.moe.layer import LayerShape, Routing
from moelora_plugin.commands.bench import timing
from moelora_plugin.commands.bench.presets import HOST_PRESETS, SLOTS, Preset
from moelora_plugin.commands.bench.results import LayerRow
from moelora_plugin.commands.bench.weights import workload

_Batch = tuple[torch.Tensor, Routing]


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).norm() / other.norm())


def _stock_plans(contenders: Any) -> list[str]:
    return [name for name in contenders.layers if name not in ("base", "moelora")]


def compare(contenders: Any, batch: _Batch) -> tuple[float, float]:
    """moelora's distance from the furthest of stock's plans, and the base's from moelora."""
    outputs = {name: layer(*batch).float() for name, layer in contenders.layers.items()}
    errors = [_distance(outputs["moelora"], outputs[name]) for name in _stock_plans(contenders)]
    worst = float(torch.tensor(errors).max())  # which, unlike Python's, keeps a NaN
    return worst, _distance(outputs["base"], outputs["moelora"])


def _microseconds(contenders: Any, batches: list[_Batch], repeats: int) -> dict[str, float]:
    graphs = {
        name: timing.capture([partial(layer, *batch) for batch in batches]).replay
        for name, layer in contenders.layers.items()
    }
    times = timing.median_microseconds(graphs, repeats)
    return {name: round(time / len(batches), 1) for name, time in times.items()}


def _host(preset: Preset, base_format: str, peer: str | None) -> tuple[LayerShape, Any]:
    """The layer as the host serves it, and what makes its contenders."""
    shape = workload.layer_shape(preset, workload.DTYPE)
    if peer:
        host = importlib.import_module("moelora_patches.sglang.drivers.bench_layer")
        return shape, partial(host.Contenders, peer=peer, routed_scale=preset.routed_scale)
    host = importlib.import_module("moelora_patches.vllm.drivers.bench.layer")
    return host.as_served(shape, base_format), host.Contenders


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
    peer: str | None = None,
) -> Iterator[LayerRow]:
    """On vLLM, or with `peer`, on SGLang."""
    device, bandwidth = torch.device("cuda", 0), timing.bytes_per_microsecond()
    cases = list(itertools.product(routings, adapter_counts, token_counts))
    progress = tqdm(total=len(presets) * len(ranks) * len(cases), desc="layer", disable=None)
    for name, rank in itertools.product(presets, ranks):
        torch.manual_seed(0)
        preset = HOST_PRESETS["sglang" if peer else "vllm"][name]
        shape, make_contenders = _host(preset, base_format, peer)
        base = workload.random_base(shape, device, bias=preset.gpt_oss_style)
        adapter = workload.random_adapter(shape, rank, device)
        sizes = slot_count or max(SLOTS, *adapter_counts), max(token_counts)
        contenders = make_contenders(shape, base, adapter, *sizes, max_rank=max_rank)
        slots = contenders.token_slots.slots
        for routing, adapters, tokens in cases:
            contenders.assign(workload.token_adapters(tokens, adapters))
            batches = workload.random_batches(shape, tokens, slots, routing)
            error, effect = compare(contenders, batches[0])
            times = _microseconds(contenders, batches, repeats)
            plans = {plan: times[plan] for plan in _stock_plans(contenders)}
            read = sum(workload.adapter_bytes(preset, rank, b.experts, slots) for _, b in batches)
            yield (
                LayerRow(
                    name,
                    rank,
                    routing,
                    adapters,
                    tokens,
                    times["base"],
                    min(plans.values()),
                    times["moelora"],
                    adapter_read_us=round(read / len(batches) / bandwidth, 1),
                    error=round(error, 5),
                    slots=slot_count,
                    max_rank=max_rank,
                    base=None if base_format == "bf16" else base_format,
                    peer=peer,
                    plans_us=plans if peer else {},
                    adapter_effect=round(effect, 3) if peer else None,
                )
            )
            progress.update()
        del contenders, base, adapter
        if peer:
            gc.collect()  # SGLang's layers refer to themselves
        torch.cuda.empty_cache()
    progress.close()
