"""Every decision about adapters, made once for all workers, which only carry out its orders."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any

from moelora_plugin.adapters.files import KEEPS_CHANGING, TRIES
from moelora_plugin.errors import AdapterError
from moelora_plugin.residency import refusals
from moelora_plugin.residency.orders import Drop, Failure, Order, Read, Shard, Source
from moelora_plugin.residency.room import Room, fits, left
from moelora_plugin.residency.seating import Seating
from moelora_plugin.residency.shelf import Shelf
from moelora_plugin.residency.statistics import Statistics
from moelora_plugin.residency.versions import Ticket, Version, are_of_different_saves

# For this long, later requests may pass one that waits for room, which keeps batches full.
PATIENCE_STEPS = 64
# Adapters that are read for requests before the pool has room for them.
READ_AHEAD = 4


@dataclass
class _Load:
    key: int
    source: Source
    outcome: "Future[Failure | None] | None" = None  # None if only requests want it
    is_kept: bool = False
    is_reload: bool = False
    tries: int = 0
    started: float = field(default_factory=time.monotonic)


class Ledger:
    def __init__(self, pool: Room, host: Room) -> None:
        self.orders: list[Order] = []
        self.is_asleep = False  # the pool's memory is given back
        self.seating, self.shelf = Seating(pool, self.orders.append), Shelf(host)
        self._statistics = Statistics()
        self._next_number = pool[0] + 1  # above the ids of the host's warm-up adapters
        self._reading: dict[int, _Load] = {}  # by number
        self._loads: dict[int, deque[_Load]] = {}  # by id: one at a time, so that the last wins
        self._unresolved: dict[int, set[Ticket]] = defaultdict(set)  # by id
        # Where an id was last loaded from. Requests that were under way still name an older path.
        self._origins: dict[int, tuple[str, str]] = {}
        self._awaited: set[Version] = set()

    @property
    def expects_reports(self) -> bool:
        return bool(self._reading or self.seating.arriving)

    # What users ask for

    def load(
        self, key: int, source: Source, *, replace: bool, keep: bool = False
    ) -> "Future[Failure | None]":
        outcome: Future[Failure | None] = Future()
        if not replace and (version := self.shelf.current.get(key)):
            self._origins.setdefault(key, version.origin)
            self._offer(key)
            outcome.set_result(None)
        else:
            self._enqueue(_Load(key, source, outcome, is_kept=keep))
        return outcome

    def remove(self, key: int) -> bool:
        self._origins.pop(key, None)
        if key not in self.shelf.current:
            return False
        self._retire(key)
        self._trim()
        return True

    def pin(self, key: int) -> bool:
        if (version := self.shelf.current.get(key)) is None:
            raise refusals.not_loaded(key)
        if failure := self._refusal_to_last(key, version, is_pinned=True):
            self._statistics.refusals += 1
            raise AdapterError(f"The adapter {key} cannot be pinned. {failure.message}")
        self.seating.set_pin(version.number, version.size)
        self._offer(key)
        return True

    def statistics(self) -> dict[str, Any]:
        seating, ranks = self.seating, range(1, len(self.seating.capacity))
        return asdict(self._statistics) | {
            "pool_bytes": seating.capacity[1:],
            "pool_free_bytes": left(seating.capacity, seating.residents.values())[1:],
            "pool_used_bytes": [sum(size[r] for size in seating.residents.values()) for r in ranks],
            "host_used_bytes": [sum(one.host_size[r] for one in self.shelf) for r in ranks],
            "resident_adapters": len(seating.residents),
            "loaded_adapters": len(self.shelf.current),
            "evictions": seating.evictions,
        }

    # The life of a request

    def enter(self, key: int, source: Source, must_reload: bool = False) -> Ticket:
        ticket = Ticket(key, source, self._next_number, must_reload)
        self._unresolved[key].add(ticket)
        self._resolve(ticket)
        return ticket

    def admit(self, ticket: Ticket, step: int) -> bool:
        """Whether the request may run on `ticket.version`. If it never will, see its `failure`."""
        if ticket.first_asked is None:
            ticket.first_asked = time.monotonic()
        if ticket.failure:
            return False
        if (version := ticket.version or self._resolve(ticket)) is None:
            self._read_for(ticket)
            return False
        if not (ticket.is_seated or self._seat(ticket, version, step)):
            return False
        if version.number in self.seating.arriving:
            return False
        if not ticket.has_run:
            ticket.has_run = True
            self._statistics.wait_seconds.add(time.monotonic() - ticket.first_asked)
        return True

    def stand(self, ticket: Ticket) -> None:
        """The request keeps its version, but does not run for a while."""
        if ticket.is_seated and ticket.version:
            ticket.is_seated, ticket.blocked_at_step = False, None
            self.seating.release(ticket.version.number)

    def leave(self, ticket: Ticket) -> None:
        version = ticket.version
        self._detach(ticket)
        if version and not version.bound:
            self._trim()

    def _detach(self, ticket: Ticket) -> None:
        self.stand(ticket)
        if version := ticket.version:
            version.tickets.remove(ticket)
            version.bound -= ticket.is_bound
            ticket.version, ticket.is_bound = None, False
            if not version.tickets:
                self._awaited.discard(version)
            is_urgent = version.number == self.seating.urgent
            if is_urgent and all(one.blocked_at_step is None for one in version.tickets):
                self.seating.give_up(version.number)
        elif waiting := self._unresolved.get(ticket.key):
            waiting.discard(ticket)
            if not waiting:
                del self._unresolved[ticket.key]

    def _fail(self, ticket: Ticket, failure: Failure) -> None:
        self._detach(ticket)
        ticket.failure = failure

    def _resolve(self, ticket: Ticket) -> Version | None:
        version = self.shelf.current.get(ticket.key)
        if version is None or (ticket.must_reload and version.confirmed_by < ticket.next_read):
            return None
        is_loaded_by_id = ticket.key in self._origins and not ticket.must_reload
        if not (is_loaded_by_id or version.origin == (ticket.source.name, ticket.source.path)):
            return None
        self._detach(ticket)
        ticket.version = version
        version.tickets.add(ticket)
        self.shelf.touch(ticket.key)
        return version

    def _seat(self, ticket: Ticket, version: Version, step: int) -> bool:
        seating, since = self.seating, ticket.blocked_at_step
        if not seating.can_ever_seat(version.number, version.size):
            self._statistics.refusals += 1
            self._fail(ticket, refusals.beside_pins(version.size, seating.beside_pins))
            self._trim()
            return False
        is_overdue = since is not None and step - since >= PATIENCE_STEPS
        if not seating.claim(version.number, version.size, is_overdue):
            ticket.blocked_at_step = step if since is None else since
            return False
        version.bound += not ticket.is_bound
        ticket.is_seated = ticket.is_bound = True
        ticket.blocked_at_step = None
        self._awaited.discard(version)
        return True

    # Reading

    def _source_for(self, ticket: Ticket) -> Source:
        own = ticket.source
        name, path = self._origins.get(ticket.key, (own.name, own.path))
        is_outdated = name == own.name and path != own.path and not ticket.must_reload
        return Source(name, path) if is_outdated else own

    def _read_for(self, ticket: Ticket) -> None:
        if ticket.key not in self._loads and len(self._awaited) + len(self._reading) < READ_AHEAD:
            load = _Load(ticket.key, self._source_for(ticket), is_reload=ticket.must_reload)
            self._enqueue(load)

    def _enqueue(self, load: _Load) -> None:
        queue = self._loads.setdefault(load.key, deque())
        queue.append(load)
        if len(queue) == 1:
            self._start(load)

    def _start(self, load: _Load) -> None:
        load.tries += 1
        self._reading[self._next_number] = load
        self.orders.append(Read(self._next_number, load.source))
        self._next_number += 1

    def finish_read(self, number: int, results: Sequence[Shard | Failure]) -> None:
        """With every worker's result."""
        load = self._reading.pop(number)
        failure = next((one for one in results if isinstance(one, Failure)), None)
        shards = [one for one in results if isinstance(one, Shard)]
        if not failure and are_of_different_saves(shards):
            if load.tries < TRIES:
                self.orders.append(Drop(number))
                return self._start(load)
            failure = Failure(KEEPS_CHANGING)
        failure = failure or self._commit(load, Version(number, load.source, shards))
        if failure:
            self._statistics.refusals += 1
            self.orders.append(Drop(number))
            for ticket in list(self._unresolved.get(load.key, ())):
                if ticket.next_read <= number and self._source_for(ticket).path == load.source.path:
                    self._fail(ticket, failure)
        else:
            self._statistics.loads += 1
            self._statistics.load_seconds.add(time.monotonic() - load.started)
        queue = self._loads[load.key]
        queue.popleft()
        if queue:
            self._start(queue[0])
        else:
            del self._loads[load.key]
        if load.outcome:
            load.outcome.set_result(failure)

    def _commit(self, load: _Load, version: Version) -> Failure | None:
        key, old = load.key, self.shelf.current.get(load.key)
        is_pinned = old is not None and old.number in self.seating.pinned
        if not fits(version.size, self.seating.capacity):
            return refusals.larger_than_pool(version.size, self.seating.capacity)
        if (load.is_kept or is_pinned) and (bad := self._refusal_to_last(key, version, is_pinned)):
            return bad

        if old and old.digest == version.digest:  # its requests can go on sharing one slot
            self.orders.append(Drop(version.number))
            old.origin, old.confirmed_by, version = version.origin, version.number, old
        else:
            if old:
                self._retire(key)
            self.shelf.current[key] = version
            self.seating.set_pin(version.number, version.size if is_pinned else None)
        version.is_kept = load.is_kept
        if load.outcome or load.is_reload:
            self._origins[key] = version.origin
        elif self._origins.get(key) != version.origin:
            self._origins.pop(key, None)

        self.shelf.touch(key)
        resolved = [self._resolve(one) for one in list(self._unresolved.get(key, ()))]
        if any(resolved) and len(self._awaited) < READ_AHEAD:
            self._awaited.add(version)
        self._trim()
        if load.outcome:
            self._offer(key)
        return None

    def _refusal_to_last(self, key: int, version: Version, is_pinned: bool) -> Failure | None:
        """Of a version that is to be pinned, or else kept, in place of the id's present one."""
        others = [one for other, one in self.shelf.current.items() if other != key]
        pinned = [one for one in others if one.number in self.seating.pinned]
        room = left(self.seating.capacity, (one.size for one in pinned))
        if is_pinned and not fits(version.size, room):
            return refusals.beside_pins(version.size, room)
        lasting = [one.host_size for one in others if one.is_kept or one in pinned]
        size, room = version.host_size, left(self.shelf.capacity, lasting)
        return None if fits(size, room) else refusals.beside_lasting(size, room)

    # The pool and host memory

    def _offer(self, key: int) -> None:
        self.shelf.touch(key)
        if not self.is_asleep:
            self.seating.offer(self.shelf.current[key].number, self.shelf.current[key].size)

    def finish_placing(self, number: int, failure: Failure | None) -> None:
        self.seating.arrive(number)
        if failure:
            self._statistics.refusals += 1
            (version,) = (one for one in self.shelf if one.number == number)
            for ticket in list(version.tickets):
                self._fail(ticket, failure)
            for key in [key for key, one in self.shelf.current.items() if one is version]:
                self._retire(key)
        self._trim()

    def _retire(self, key: int) -> None:
        self.seating.set_pin(self.shelf.current[key].number, None)
        self.shelf.retire(key)

    def _is_needed(self, version: Version) -> bool:
        number, seating = version.number, self.seating
        is_expected = version in self._awaited or number == seating.urgent
        return bool(version.bound) or is_expected or number in (*seating.arriving, *seating.pinned)

    def _trim(self) -> None:
        surplus, evicted = self.shelf.take_surplus(self._is_needed)
        self._statistics.host_evictions += evicted
        for version in surplus:
            self.seating.evict(version.number)
            self.orders.append(Drop(version.number))
            for ticket in list(version.tickets):
                self._detach(ticket)
                self._unresolved[ticket.key].add(ticket)
