"""The level's results as text tables."""

import statistics

from moelora_plugin.commands.bench.swap.results import SwapRun, Zipf
from moelora_plugin.commands.bench.tables import table

_MIB, _GIB = 2**20, 2**30


def _residency(run: SwapRun) -> str:
    text = f"Adapters of rank {run.rank} in the pool, under --max-lora-rank {run.max_rank}\n"
    text += table(
        [
            ("layout", row.layout),
            ("MiB each", f"{row.adapter_bytes / _MIB:.0f}"),
            ("resident", row.resident),
            ("GiB used", f"{row.used_bytes / _GIB:.2f}"),
            ("pool GiB", f"{row.pool_bytes / _GIB:.2f}"),
            ("used / own bytes", f"{row.overhead:.3f}"),
        ]
        for row in run.residency
    )
    if stock := run.zipf.engines.get("stock"):
        reserved = stock.reserved_bytes * run.layers / run.zipf.layers
        text += f"\nStock reserves {reserved / _GIB:.2f} GiB for {stock.max_loras}"
        text += "." if run.layers == run.zipf.layers else f", scaled from {run.zipf.layers} layers."
    return text


def _stalls(run: SwapRun) -> str:
    return "The longest gap between tokens while an adapter loads\n" + table(
        [
            ("engine", kind),
            ("worst ms", f"{max(one.gap_ms):.1f}"),
            ("median ms", f"{statistics.median(one.gap_ms):.1f}"),
            ("worst with no load", f"{max(one.floor_ms):.1f}"),
            ("load ms", f"{statistics.median(one.load_ms):.0f}"),
            ("adapter moves logprobs by", f"{one.adapter_effect:.3f}"),
        ]
        for kind, one in run.stalls.items()
    )


def _copy(run: SwapRun) -> str:
    copy = run.copy
    return (
        f"{copy.adapter_bytes / _MIB:.0f} MiB reach the pool in {copy.pool_ms:.2f} ms: "
        f"{copy.pool_ms / copy.plain_ms:.2f} times a plain pinned copy ({copy.plain_ms:.2f} ms)."
    )


def _zipf(zipf: Zipf) -> str:
    engines = table(
        [
            ("engine", kind),
            ("max loras", one.max_loras),
            ("adapter GiB", f"{one.reserved_bytes / _GIB:.2f}"),
            ("tokens/s", f"{statistics.median(one.tokens_per_second):.0f}"),
            ("longest wait s", f"{one.longest_wait_seconds:.2f}"),
            ("evictions", "unknown" if one.evictions is None else one.evictions),
            ("ranks move logprobs by", " ".join(f"{effect:.3f}" for effect in one.adapter_effects)),
        ]
        for kind, one in zipf.engines.items()
    )
    text = (
        f"{zipf.adapters} adapters of ranks {', '.join(map(str, zipf.ranks))} in Zipf use: "
        f"{zipf.layers} layers, {zipf.requests} requests from {zipf.clients} clients\n{engines}"
    )
    if zipf.speedup:
        text += f"\nmoelora has {zipf.speedup:.2f} times stock's throughput."
    return text


def sections(run: SwapRun) -> list[str]:
    return [
        f"Swapping: {run.preset}, {run.layers} layers, adapters on experts and attention",
        *([_residency(run)] if run.residency else []),
        *([_stalls(run)] if run.stalls else []),
        _copy(run),
        *([_zipf(run.zipf)] if run.zipf.engines else []),
    ]
