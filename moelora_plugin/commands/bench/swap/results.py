"""What the level measures. Dictionaries are by engine: "stock" or "moelora"."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec

from moelora_plugin.commands.bench.bounds import Bytes, Count, CountOrZero, Time, TimeOrZero
from moelora_plugin.commands.bench.effect import effect_faults

Times = Annotated[list[Time], msgspec.Meta(min_length=1)]  # by repeat


@dataclass(frozen=True)
class Residency:
    """The pool at its fullest, with adapters of one layout."""

    layout: str
    adapter_bytes: Count  # of one adapter's tensors
    resident: Count
    used_bytes: Bytes
    pool_bytes: Count

    @property
    def overhead(self) -> float:
        return self.used_bytes / (self.resident * self.adapter_bytes)


@dataclass(frozen=True)
class PoolCopy:
    adapter_bytes: Count
    pool_ms: Time
    plain_ms: Time


@dataclass(frozen=True)
class Stall:
    gap_ms: Times  # the longest between two tokens of a request, while an adapter loads
    floor_ms: Times  # the same, with no load
    load_ms: Times
    adapter_effect: float  # the mean change in a prompt's logprobs


@dataclass(frozen=True)
class Throughput:
    max_loras: Count
    reserved_bytes: Count  # for adapters, on the GPU
    tokens_per_second: Times
    longest_wait_seconds: TimeOrZero  # for a first token
    adapter_effects: list[float]  # by rank
    evictions: CountOrZero | None = None  # stock does not count them


@dataclass(frozen=True)
class Zipf:
    layers: Count
    adapters: Count
    ranks: list[Count]
    clients: Count
    requests: Count
    engines: dict[str, Throughput]

    def __post_init__(self) -> None:
        if any(len(one.adapter_effects) != len(self.ranks) for one in self.engines.values()):
            raise ValueError("adapter_effects needs an entry for each rank")

    @property
    def speedup(self) -> float | None:
        """The median over repeats, in each of which both engines had the same requests."""
        if not {"moelora", "stock"} <= self.engines.keys():
            return None
        ours, stock = (self.engines[kind].tokens_per_second for kind in ("moelora", "stock"))
        return statistics.median(a / b for a, b in zip(ours, stock, strict=False))


@dataclass
class SwapRun:
    """Filled part by part. What is missing is among the failures of the whole result."""

    preset: str
    layers: Count
    rank: Count
    max_rank: Count
    copy: PoolCopy
    residency: list[Residency]
    stalls: dict[str, Stall]
    zipf: Zipf

    def faults(self) -> Iterator[str]:
        stall = {kind: one.adapter_effect for kind, one in self.stalls.items()}
        by_rank = [
            {kind: one.adapter_effects[index] for kind, one in self.zipf.engines.items()}
            for index in range(len(self.zipf.ranks))
        ]
        places = ["beside a load", *(f"at rank {rank}" for rank in self.zipf.ranks)]
        for place, effects in zip(places, [stall, *by_rank], strict=True):
            if "moelora" in effects:
                for fault in effect_faults(effects["moelora"], effects.get("stock")):
                    yield f"{place}, {fault}"
