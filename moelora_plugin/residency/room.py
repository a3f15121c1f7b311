"""Amounts of room: a count of adapters, and bytes on each rank, whose shards can differ."""

import operator
from collections.abc import Iterable

Room = tuple[int, ...]


def fits(size: Room, room: Room) -> bool:
    return all(map(operator.le, size, room))


def left(room: Room, taken: Iterable[Room]) -> Room:
    return tuple(whole - sum(parts) for whole, *parts in zip(room, *taken, strict=True))


def tightest_bytes(size: Room, room: Room) -> tuple[int, int]:
    """Of each, on the rank where `size` fits worst."""
    return max(zip(size[1:], room[1:], strict=True), key=lambda pair: pair[0] - pair[1])
