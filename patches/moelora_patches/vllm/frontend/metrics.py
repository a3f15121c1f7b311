"""moelora's figures on vLLM's own /metrics. Each scrape asks the engines for them."""

import asyncio
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.frontend.routes import ask_every_engine
from moelora_plugin.scheduling.statistics import BUCKET_SECONDS

_PATIENCE_SECONDS = 1.0  # then the scrape gets the last figures
_BY_RANK = {
    "pool_used_bytes": "GPU memory that resident adapters take.",
    "pool_free_bytes": "GPU memory of the pool that no adapter takes.",
    "host_used_bytes": "CPU memory that loaded adapters take.",
}
_GAUGES = {
    "resident_adapters": "Adapters in the pool.",
    "loaded_adapters": "Adapters in CPU memory, apart from replaced and removed ones.",
}
_COUNTERS = {
    "loads": "Adapters read into CPU memory.",
    "refusals": "Loads, pins and requests refused for their adapter.",
    "evictions": "Adapters evicted from the pool to make room.",
    "host_evictions": "Adapters dropped from CPU memory to make room.",
}
_HISTOGRAMS = {
    "load_seconds": "From asking for an adapter until every worker has read it.",
    "wait_seconds": "From a request's turn in the queue until its adapter is ready.",
}


class _Figures(Collector):
    by_engine: tuple[dict[str, Any], ...] = ()

    def describe(self) -> list[Metric]:
        return []  # so that registering twice is harmless

    def collect(self) -> Iterator[Metric]:
        engines = [(str(index), figures) for index, figures in enumerate(self.by_engine)]
        if not engines:
            return
        for name, text in _BY_RANK.items():
            by_rank = GaugeMetricFamily(f"moelora_{name}", text, labels=["engine", "rank"])
            for engine, figures in engines:
                for rank, value in enumerate(figures[name]):
                    by_rank.add_metric([engine, str(rank)], value)
            yield by_rank
        for kind, texts in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in texts.items():
                family = kind(f"moelora_{name}", text, labels=["engine"])
                for engine, figures in engines:
                    family.add_metric([engine], figures[name])
                yield family
        for name, text in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"moelora_{name}", text, labels=["engine"])
            for engine, figures in engines:
                bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
                buckets = zip(bounds, itertools.accumulate(figures[name]["counts"]), strict=True)
                histogram.add_metric([engine], list(buckets), figures[name]["total"])
            yield histogram


_figures = _Figures()


class _RefreshBeforeScrape:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._asking: asyncio.Task[None] | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            engine: Any = getattr(scope["app"].state, "engine_client", None)
            if hasattr(engine, "engine_core") and engine.vllm_config.lora_config:
                if self._asking is None or self._asking.done():
                    self._asking = asyncio.create_task(self._ask(engine.engine_core))
                await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        await self._app(scope, receive, send)

    async def _ask(self, client: Any) -> None:
        try:
            answers = await ask_every_engine(client, "statistics", ())
        except Exception:  # a dead engine has no figures, and the host reports its death
            answers = []
        _figures.by_engine = tuple(answers)


def decorate_attach_router(host_attach: HostMethod) -> HostMethod:
    @functools.wraps(host_attach)
    def attach_router(app: Any) -> None:
        host_attach(app)
        app.add_middleware(_RefreshBeforeScrape)

    return attach_router


def decorate_registry(host_registry: HostMethod) -> HostMethod:
    @functools.wraps(host_registry)
    def get_prometheus_registry() -> Any:
        registry = host_registry()
        registry.register(_figures)
        return registry

    return get_prometheus_registry
