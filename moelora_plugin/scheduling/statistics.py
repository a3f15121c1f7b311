"""Counts and durations, for the host's metrics page."""

import bisect
from dataclasses import asdict, dataclass, field
from typing import Any

from moelora_plugin.scheduling.capacity import left
from moelora_plugin.scheduling.cpu_cache import CpuCache
from moelora_plugin.scheduling.gpu_cache import GpuCache

BUCKET_SECONDS = (0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
BY_RANK = {
    "pool_used_bytes": "GPU memory that resident adapters take.",
    "pool_free_bytes": "GPU memory of the pool that no adapter takes.",
    "host_used_bytes": "CPU memory that loaded adapters take.",
}
GAUGES = {
    "resident_adapters": "Adapters in the pool.",
    "loaded_adapters": "Adapters in CPU memory, apart from replaced and removed ones.",
}
COUNTERS = {
    "loads": "Adapters read into CPU memory.",
    "refusals": "Loads, pins and requests refused for their adapter.",
    "evictions": "Adapters evicted from the pool to make room.",
    "host_evictions": "Adapters dropped from CPU memory to make room.",
}
HISTOGRAMS = {
    "load_seconds": "From asking for an adapter until every worker has read it.",
    "wait_seconds": "From a request's turn in the queue until its adapter is ready.",
}


@dataclass
class Durations:
    # By bucket, and last those beyond every bucket.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    total: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total += seconds


@dataclass
class Statistics:
    loads: int = 0
    refusals: int = 0
    host_evictions: int = 0
    load_seconds: Durations = field(default_factory=Durations)
    wait_seconds: Durations = field(default_factory=Durations)

    def beside(self, gpu_cache: GpuCache, cpu_cache: CpuCache) -> dict[str, Any]:
        """With what the caches hold now. Sizes are by rank."""
        ranks, residents = range(1, len(gpu_cache.capacity)), gpu_cache.residents.values()
        return asdict(self) | {
            "pool_bytes": gpu_cache.capacity[1:],
            "pool_free_bytes": left(gpu_cache.capacity, residents)[1:],
            "pool_used_bytes": [sum(size[r] for size in residents) for r in ranks],
            "host_used_bytes": [sum(one.cpu_size[r] for one in cpu_cache) for r in ranks],
            "resident_adapters": len(residents),
            "loaded_adapters": len(cpu_cache.current),
            "evictions": gpu_cache.evictions,
        }
