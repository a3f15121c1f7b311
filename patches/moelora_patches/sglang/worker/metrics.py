"""moelora's figures on SGLang's own /metrics, which gathers them from its processes' files."""

import time
from collections.abc import Callable
from typing import Any

from moelora_plugin.scheduling import statistics

_ENGINE = "0"


class Metrics:
    """In the first rank's process. Sizes are those of the rank that holds most."""

    def __init__(self) -> None:
        # Only now has SGLang told this library to write to files.
        from prometheus_client import Counter, Gauge, Histogram

        def own(kind: Any, name: str, text: str, **options: Any) -> Any:
            labels = ["engine", "rank"] if name in statistics.BY_RANK else ["engine"]
            return kind(f"moelora_{name}", text, labels, **options).labels(*[_ENGINE] * len(labels))

        self._record: dict[str, Callable[[float], None]] = {}
        for name, text in (statistics.BY_RANK | statistics.GAUGES).items():
            self._record[name] = own(Gauge, name, text, multiprocess_mode="mostrecent").set
        for name, text in statistics.COUNTERS.items():
            self._record[name] = own(Counter, name, text).inc
        for name, text in statistics.HISTOGRAMS.items():
            histogram = own(Histogram, name, text, buckets=statistics.BUCKET_SECONDS)
            self._record[name] = histogram.observe

    def record(self, **figures: float) -> None:
        """By name: a gauge's value, what a counter gains, or one duration."""
        for name, value in figures.items():
            self._record[name](value)

    def note_turn(self, request: Any, fits: bool) -> None:
        """The host asks about a request until it runs, and again if it is retracted."""
        first = vars(request).setdefault("moelora_first_turn", time.monotonic())
        if fits and first is not None:
            self.record(wait_seconds=time.monotonic() - first)
            request.moelora_first_turn = None
