"""A capacity or a size: a count of adapters, then bytes on each rank, whose shards can differ."""

import operator
from collections.abc import Iterable

Capacity = tuple[int, ...]


def fits(size: Capacity, room: Capacity) -> bool:
    return all(map(operator.le, size, room))


def left(room: Capacity, taken: Iterable[Capacity]) -> Capacity:
    return tuple(whole - sum(parts) for whole, *parts in zip(room, *taken, strict=True))


def tightest_bytes(size: Capacity, room: Capacity) -> tuple[int, int]:
    """Of each, on the rank where `size` fits worst."""
    return max(zip(size[1:], room[1:], strict=True), key=lambda pair: pair[0] - pair[1])
