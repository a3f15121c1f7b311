"""Every decision about adapters, made once for all workers, which only carry out its orders."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

from moelora_plugin.adapters.files import TRIES
from moelora_plugin.errors import AdapterError
from moelora_plugin.residency import refusals
from moelora_plugin.residency.orders import Drop, Failure, Order, Shard, Source
from moelora_plugin.residency.reads import Load, Reads
from moelora_plugin.residency.room import Room, fits, left
from moelora_plugin.residency.seating import Seating
from moelora_plugin.residency.shelf import Shelf
from moelora_plugin.residency.statistics import Statistics
from moelora_plugin.residency.versions import (
    Group,
    Identity,
    Ticket,
    Version,
    are_of_different_saves,
)

# For this long, later requests may pass one that waits for room, which keeps batches full.
PATIENCE_STEPS = 64
# Adapters that are read for requests before the pool has room for them.
READ_AHEAD = 4


class Ledger:
    def __init__(self, pool: Room, host: Room) -> None:
        self.orders: list[Order] = []
        self.is_asleep = False  # the pool's memory is given back
        self.seating, self.shelf = Seating(pool, self.orders.append), Shelf(host)
        self._statistics = Statistics()
        # Numbers start above the ids of the host's warm-up adapters.
        self.reads = Reads(pool[0] + 1, self.orders.append)
        self._unresolved: dict[int, set[Ticket]] = defaultdict(set)  # by id
        self._awaited: set[Version] = set()
        self._groups: dict[str, Group] = defaultdict(Group)  # by label
        self._staged: dict[str, tuple[Load, Version]] = {}  # by label

    @property
    def expects_reports(self) -> bool:
        return bool(self.reads.under_way or self.seating.arriving)

    # What users ask for

    def load(
        self, key: int, source: Source, *, replace: bool, keep: bool = False, stage: str = ""
    ) -> "Future[Failure | None]":
        """With a label for `stage`, it is only read, so that several engines can agree on it."""
        outcome: Future[Failure | None] = Future()
        load = Load(key, source, outcome, is_kept=keep, replaces=replace, stage=stage or None)
        if not replace and (version := self.shelf.current.get(key)):
            self.reads.origins.setdefault(key, version.origin)
            self._offer(key)
            outcome.set_result(None)
        elif stage:
            self.reads.start(load)
        else:
            self.reads.enqueue(load)
        return outcome

    def staged_digest(self, stage: str) -> bytes | None:
        """None if there was nothing to read."""
        return self._staged[stage][1].saved_digest if stage in self._staged else None

    def conclude(self, stage: str, is_agreed: bool, open_groups: Sequence[str]) -> Failure | None:
        """`open_groups` have begun on other engines, and keep the version that is replaced."""
        if stage not in self._staged:
            return None
        load, version = self._staged.pop(stage)
        if not is_agreed or (not load.replaces and load.key in self.shelf.current):
            self.orders.append(Drop(version.number))
            return None
        for label in open_groups if load.key in self.reads.identities else ():
            group = self._groups[label]
            if not (group.version or group.digest):
                group.follow(self.shelf.current.get(load.key))
            group.digest = group.digest or (group.version or self.reads.identities[load.key]).digest
        return self._account(load, version.number, self._commit(load, version))

    def remove(self, key: int) -> bool:
        self.reads.forget(key)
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

    def enter(
        self,
        key: int,
        source: Source,
        must_reload: bool = False,
        group: str | None = None,
        must_be_loaded: bool = False,
    ) -> Ticket:
        """The requests of one `group` run on one version. The group lasts until `close`."""
        shared = self._groups[group] if group else None
        ticket = Ticket(key, source, self.reads.next_number, must_reload, shared, must_be_loaded)
        self._unresolved[key].add(ticket)
        self._resolve(ticket)
        return ticket

    def close(self, labels: Sequence[str]) -> None:
        """These groups get no more requests. Those that they have still agree."""
        for label in labels:
            group = self._groups.pop(label, None) or Group()
            version, group.is_open = group.version, False
            group.follow(None)
            if version in self.shelf.retired:
                self._trim()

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

    def _refuse(self, ticket: Ticket, failure: Failure) -> None:
        self._statistics.refusals += 1
        self._fail(ticket, failure)

    def _current_for(self, ticket: Ticket) -> Version | None:
        version = self.shelf.current.get(ticket.key)
        if version is None or (ticket.must_reload and version.confirmed_by < ticket.next_read):
            return None
        is_loaded_by_id = ticket.key in self.reads.origins and not ticket.must_reload
        is_own = version.origin == (ticket.source.name, ticket.source.path)
        return version if is_loaded_by_id or is_own else None

    def _resolve(self, ticket: Ticket) -> Version | None:
        group = ticket.group
        if (version := (group and group.version) or self._current_for(ticket)) is None:
            return None
        self._detach(ticket)
        ticket.version = version
        version.tickets.add(ticket)
        if group and group.is_open:
            group.follow(version)
        if version is self.shelf.current.get(ticket.key):
            self.shelf.touch(ticket.key)
        return version

    def _seat(self, ticket: Ticket, version: Version, step: int) -> bool:
        seating, since = self.seating, ticket.blocked_at_step
        failure = None
        if ticket.group and ticket.group.digest not in (None, version.digest):
            failure = refusals.REPLACED_MIDWAY
        elif not seating.can_ever_seat(version.number, version.size):
            failure = refusals.beside_pins(version.size, seating.beside_pins)
        if failure:
            self._refuse(ticket, failure)
            self._trim()
            return False
        is_overdue = since is not None and step - since >= PATIENCE_STEPS
        if not seating.claim(version.number, version.size, is_overdue):
            ticket.blocked_at_step = step if since is None else since
            return False
        if ticket.group:
            ticket.group.digest = version.digest
        version.bound += not ticket.is_bound
        ticket.is_seated = ticket.is_bound = True
        ticket.blocked_at_step = None
        self._awaited.discard(version)
        return True

    # Reading

    def _read_for(self, ticket: Ticket) -> None:
        if ticket.key in self.reads.queues:
            return
        if ticket.must_be_loaded and ticket.key in self.reads.removed:
            return self._refuse(ticket, refusals.UNLOADED)
        if len(self._awaited) + self.reads.progressing < READ_AHEAD:
            load = Load(ticket.key, self.reads.source_for(ticket))
            load.is_reload = load.replaces = ticket.must_reload
            self.reads.enqueue(load)

    def finish_read(self, number: int, results: Sequence[Shard | Failure]) -> None:
        """With every worker's result."""
        load = self.reads.under_way.pop(number)
        failure = next((one for one in results if isinstance(one, Failure)), None)
        shards = [one for one in results if isinstance(one, Shard)]
        if load.expected and load.expected is not self.reads.identities.get(load.key):
            self.orders.append(Drop(number))  # the id has been replaced or removed meanwhile
            return self.reads.start(load) if load.outcome else self.reads.start_next(load.key)
        if not failure and are_of_different_saves(shards):
            if load.tries < TRIES and load.source.tensors is None:
                self.orders.append(Drop(number))
                return self.reads.start(load)
            failure = refusals.DIFFERENT_SAVES
        if not failure:
            version = Version(number, load.source, shards)
            if load.expected and load.expected.digest != version.digest:
                failure = refusals.OTHER_WEIGHTS
            elif not load.stage:
                failure = self._commit(load, version)
            elif not (failure := self._refusal(load, version)):
                self._staged[load.stage] = load, version
        if failure and load.expected:
            failure = refusals.at_second_read(failure)
        if failure or not load.stage:
            self._account(load, number, failure)
        if not load.stage:
            self.reads.start_next(load.key)
        if load.outcome:
            load.outcome.set_result(failure)

    def _account(self, load: Load, number: int, failure: Failure | None) -> Failure | None:
        if not failure:
            self._statistics.loads += 1
            self._statistics.load_seconds.add(time.monotonic() - load.started)
            return None
        self._statistics.refusals += 1
        self.orders.append(Drop(number))
        # A replacement that failed says nothing of the weights that other requests wait for.
        is_replacement = load.replaces and load.key in self.reads.identities
        for ticket in list(self._unresolved.get(load.key, ())):
            is_for_it = not load.expected if ticket.must_reload else not is_replacement
            is_same_path = self.reads.source_for(ticket).path == load.source.path
            if is_for_it and is_same_path and ticket.next_read <= number:
                self._fail(ticket, failure)
        return failure

    def _is_pinned(self, key: int) -> bool:
        return key in self.shelf.current and self.shelf.current[key].number in self.seating.pinned

    def _refusal(self, load: Load, version: Version) -> Failure | None:
        if not fits(version.size, self.seating.capacity):
            return refusals.larger_than_pool(version.size, self.seating.capacity)
        is_pinned = self._is_pinned(load.key)
        must_last = load.is_kept or is_pinned
        return self._refusal_to_last(load.key, version, is_pinned) if must_last else None

    def _commit(self, load: Load, version: Version) -> Failure | None:
        key, old, is_pinned = load.key, self.shelf.current.get(load.key), self._is_pinned(load.key)
        if failure := self._refusal(load, version):
            return failure

        self.reads.remember(load, Identity(version.origin, version.digest, version.location))
        if old and old.digest == version.digest:  # its requests can go on sharing one slot
            self.orders.append(Drop(version.number))
            old.origin, old.confirmed_by, version = version.origin, version.number, old
        else:
            if old:
                self._retire(key)
            self.shelf.current[key] = version
            self.seating.set_pin(version.number, version.size if is_pinned else None)
        version.is_kept = load.is_kept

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
            for group in list(version.groups):
                group.follow(None)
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
            for group in list(version.groups):
                group.follow(None)
            for ticket in list(version.tickets):
                self._detach(ticket)
                self._unresolved[ticket.key].add(ticket)
