"""moelora's figures on SGLang's own /metrics, which gathers them from its processes' files."""

from collections.abc import Mapping, Sequence

from moelora_plugin.scheduling import statistics
from moelora_plugin.scheduling.capacity import Capacity
from moelora_plugin.scheduling.gpu_cache import GpuCache

_ENGINE = "0"


class Metrics:
    """In the first rank's process. Sizes are those of the rank that holds most."""

    def __init__(self) -> None:
        # Only now has SGLang told this library to write to files.
        from prometheus_client import Counter, Gauge, Histogram

        def gauge(name: str, text: str, labels: Sequence[str]) -> Gauge:
            family = Gauge(f"moelora_{name}", text, labels, multiprocess_mode="mostrecent")
            return family.labels(*[_ENGINE] * len(labels))

        self._gauges = {n: gauge(n, t, ["engine", "rank"]) for n, t in statistics.BY_RANK.items()}
        self._gauges |= {n: gauge(n, text, ["engine"]) for n, text in statistics.GAUGES.items()}
        self._counters = {
            name: Counter(f"moelora_{name}", statistics.COUNTERS[name], ["engine"]).labels(_ENGINE)
            for name in ("loads", "refusals", "evictions")
        }
        text, buckets = statistics.HISTOGRAMS["load_seconds"], statistics.BUCKET_SECONDS
        seconds = Histogram("moelora_load_seconds", text, ["engine"], buckets=buckets)
        self.load_seconds = seconds.labels(_ENGINE)

    def publish(self, pool: GpuCache, loaded: list[Capacity], counted: Mapping[str, int]) -> None:
        used = sum(size[1] for size in pool.residents.values())
        for name, value in {
            "pool_used_bytes": used,
            "pool_free_bytes": pool.capacity[1] - used,
            "host_used_bytes": sum(size[1] for size in loaded),
            "resident_adapters": len(pool.residents),
            "loaded_adapters": len(loaded),
        }.items():
            self._gauges[name].set(value)
        for name, amount in counted.items():
            self._counters[name].inc(amount)
