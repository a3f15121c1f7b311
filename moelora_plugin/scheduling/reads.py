"""The reads under way and in line, and what each id was loaded as, for a second read to find."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from moelora_plugin.scheduling.messages import Command, Failure, Read, Source
from moelora_plugin.scheduling.versions import Identity, Lease


@dataclass
class Load:
    key: int
    source: Source
    outcome: "Future[Failure | None] | None" = None  # None if only requests want it
    is_kept: bool = False
    is_reload: bool = False
    replaces: bool = False
    stage: str | None = None  # its label, if it takes effect only at `AdapterScheduler.conclude`
    expected: Identity | None = None  # if it must find what was loaded before
    tries: int = 0
    started: float = field(default_factory=time.monotonic)


class Reads:
    def __init__(self, first_number: int, send: Callable[[Command], None]) -> None:
        self.next_number, self._send = first_number, send
        self.under_way: dict[int, Load] = {}  # by number
        self.stalled: set[int] = set()  # the numbers of those that wait for their storage
        self.queues: dict[int, deque[Load]] = {}  # by id: one at a time, so that the last wins
        self.identities: dict[int, Identity] = {}  # by id
        # Where an id was last loaded from. Requests that were under way still name an older path.
        self.origins: dict[int, tuple[str, str]] = {}
        self.removed: set[int] = set()

    @property
    def progressing(self) -> int:
        return len(self.under_way.keys() - self.stalled)

    def forget(self, key: int) -> None:
        self.origins.pop(key, None)
        if self.identities.pop(key, None):
            self.removed.add(key)

    def remember(self, load: Load, identity: Identity) -> None:
        self.identities[load.key] = identity
        self.removed.discard(load.key)
        if load.outcome or load.is_reload:
            self.origins[load.key] = identity.origin
        elif self.origins.get(load.key) != identity.origin:
            self.origins.pop(load.key, None)

    def source_for(self, lease: Lease) -> Source:
        own = lease.source
        name, path = self.origins.get(lease.key, (own.name, own.path))
        is_outdated = name == own.name and path != own.path and not lease.must_reload
        return Source(name, path) if is_outdated else own

    def enqueue(self, load: Load) -> None:
        queue = self.queues.setdefault(load.key, deque())
        queue.append(load)
        if len(queue) == 1:
            self.start(load)

    def start(self, load: Load) -> None:
        source, known = load.source, self.identities.get(load.key)
        is_second_read = known and not load.replaces and known.origin == (source.name, source.path)
        load.expected = known if is_second_read else None
        if load.expected:
            source = replace(source, location=load.expected.location)
        load.tries += 1
        self.under_way[self.next_number] = load
        self._send(Read(self.next_number, source))
        self.next_number += 1

    def start_next(self, key: int) -> None:
        queue = self.queues[key]
        queue.popleft()
        if queue:
            self.start(queue[0])
        else:
            del self.queues[key]
