"""Pauses in streams of tokens."""

import itertools


def longest_gap(arrivals: list[list[float]], start: float, end: float) -> float:
    """Between two tokens of one request, of which the later came after `start` and by `end`."""
    return max(
        later - earlier
        for times in arrivals
        for earlier, later in itertools.pairwise(times)
        if start < later <= end
    )
