"""One read of an adapter (a version), and a request's hold on it (a lease)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from moelora_plugin.scheduling.messages import Failure, Shard, Source


def are_of_different_saves(shards: Sequence[Shard]) -> bool:
    """Each worker reads for itself: at another moment, and perhaps from another disk."""
    return len({shard.saved_digest for shard in shards}) > 1


@dataclass(frozen=True, eq=False)
class Identity:
    """What an id stands for. It outlasts the weights' time in CPU memory."""

    origin: tuple[str, str]  # name and path
    digest: str
    location: str


class Version:
    """Never changes. It lives while its id stands for it, and then until its requests end."""

    def __init__(self, number: int, source: Source, shards: Sequence[Shard]) -> None:
        self.number = number
        self.origin = source.name, source.path
        self.size = (1, *(shard.pool_bytes for shard in shards))
        self.cpu_size = (1, *(shard.cpu_bytes for shard in shards))
        self.digest = hashlib.sha256(b"".join(shard.digest for shard in shards)).hexdigest()
        self.saved_digest = shards[0].saved_digest
        # For KV blocks. That of the files is the same for any way of sharding them.
        self.cache_key = self.saved_digest.hex() if shards[0].is_shared else self.digest
        locations = {shard.location for shard in shards}
        self.location = locations.pop() if len(locations) == 1 else ""
        self.confirmed_by = number  # the last read that found these weights
        self.is_kept = False  # it has no file to be read from again
        self.leases: set[Lease] = set()
        self.groups: set[Group] = set()
        self.bound = 0  # the leases that can take no other version


@dataclass(eq=False)
class Group:
    """The engine's requests that make up one of the user's: its samples, prompts and beams."""

    version: Version | None = None
    digest: str | None = None  # once one of them has run, the others can take no other weights
    is_open: bool = True

    def follow(self, version: Version | None) -> None:
        if self.version:
            self.version.groups.remove(self)
        self.version = version
        if version:
            version.groups.add(self)


@dataclass(eq=False)
class Lease:
    """One request's hold on a version, from its arrival until it ends."""

    key: int  # the user's id for the adapter
    source: Source
    next_read: int  # the number of the first read to start after the request came
    must_reload: bool
    group: Group | None = None
    must_be_loaded: bool = False  # it names an adapter of a server, and is no request to load one
    version: Version | None = None
    is_bound: bool = False
    has_slot: bool = False
    failure: Failure | None = None
    blocked_at_step: int | None = None
    first_asked: float | None = None
    has_run: bool = False
