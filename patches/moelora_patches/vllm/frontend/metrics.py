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
from moelora_plugin.scheduling.statistics import (
    BUCKET_SECONDS,
    BY_RANK,
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
)

_PATIENCE_SECONDS = 1.0  # then the scrape gets the last figures


class _Figures(Collector):
    by_engine: tuple[dict[str, Any], ...] = ()

    def describe(self) -> list[Metric]:
        return []  # so that registering twice is harmless

    def collect(self) -> Iterator[Metric]:
        engines = [(str(index), figures) for index, figures in enumerate(self.by_engine)]
        if not engines:
            return
        for name, text in BY_RANK.items():
            by_rank = GaugeMetricFamily(f"moelora_{name}", text, labels=["engine", "rank"])
            for engine, figures in engines:
                for rank, value in enumerate(figures[name]):
                    by_rank.add_metric([engine, str(rank)], value)
            yield by_rank
        for kind, texts in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, text in texts.items():
                family = kind(f"moelora_{name}", text, labels=["engine"])
                for engine, figures in engines:
                    family.add_metric([engine], figures[name])
                yield family
        for name, text in HISTOGRAMS.items():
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
