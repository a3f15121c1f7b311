"""Counts and durations, for the host's metrics page."""

import bisect
from dataclasses import dataclass, field

BUCKET_SECONDS = (0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)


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
