"""One reading of an adapter, and a request's hold on it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from moelora_plugin.residency.orders import Failure, Shard, Source


def are_of_different_saves(shards: Sequence[Shard]) -> bool:
    """Each worker opens the files for itself, and a trainer may replace them in between."""
    machines = {shard.machine for shard in shards}
    return len({(shard.machine, shard.stamp) for shard in shards}) > len(machines)


class Version:
    """Never changes. It lives while its id stands for it, and then until its requests end."""

    def __init__(self, number: int, source: Source, shards: Sequence[Shard]) -> None:
        self.number = number
        self.origin = source.name, source.path
        self.size = (1, *(shard.pool_bytes for shard in shards))
        self.host_size = (1, *(shard.host_bytes for shard in shards))
        self.digest = hashlib.sha256(b"".join(shard.digest for shard in shards)).hexdigest()
        self.confirmed_by = number  # the last read that found these weights
        self.is_kept = False  # it has no file to be read from again
        self.tickets: set[Ticket] = set()
        self.bound = 0  # the tickets that can take no other version


@dataclass(eq=False)
class Ticket:
    key: int  # the user's id for the adapter
    source: Source
    next_read: int  # the number of the first read to start after the request came
    must_reload: bool
    version: Version | None = None
    is_bound: bool = False
    is_seated: bool = False
    failure: Failure | None = None
    blocked_at_step: int | None = None
    first_asked: float | None = None
    has_run: bool = False
