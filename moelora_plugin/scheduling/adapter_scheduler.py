"""Every decision about adapters, made once in the engine's process for all workers.

Workers only carry out its commands and report back, so every rank holds the same versions.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from moelora_plugin.adapters.storage.files import TRIES
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling import refusals
from moelora_plugin.scheduling.capacity import Capacity, fits, left
from moelora_plugin.scheduling.cpu_cache import CpuCache
from moelora_plugin.scheduling.gpu_cache import GpuCache
from moelora_plugin.scheduling.messages import Command, Drop, Failure, Shard, Source
from moelora_plugin.scheduling.reads import Load, Reads
from moelora_plugin.scheduling.statistics import Statistics
from moelora_plugin.scheduling.versions import (
    Group,
    Identity,
    Lease,
    Version,
    are_of_different_saves,
)

# For this long, later requests may pass one that waits for room, which keeps batches full.
PATIENCE_STEPS = 64
# Adapters that are read for requests before the pool has room for them.
READ_AHEAD = 4


class AdapterScheduler:
    """Queues its commands in `commands`, and never blocks.

    A request is admitted only once its version is in every pool, where it stays until the request
    ends or is suspended.
    """

    def __init__(self, pool: Capacity, host: Capacity) -> None:
        self.commands: list[Command] = []
        self.is_asleep = False  # the pool's memory is given back
        self.gpu_cache, self.cpu_cache = GpuCache(pool, self.commands.append), CpuCache(host)
        self._statistics = Statistics()
        # Numbers start above the ids of the host's warm-up adapters.
        self.reads = Reads(pool[0] + 1, self.commands.append)
        self._unresolved: dict[int, set[Lease]] = defaultdict(set)  # by id
        self._awaited: set[Version] = set()
        self._groups: dict[str, Group] = defaultdict(Group)  # by label
        self._staged: dict[str, tuple[Load, Version]] = {}  # by label

    @property
    def expects_reports(self) -> bool:
        return bool(self.reads.under_way or self.gpu_cache.arriving)

    # What users ask for

    def load(
        self, key: int, source: Source, *, replace: bool, keep: bool = False, stage: str = ""
    ) -> "Future[Failure | None]":
        """With a label for `stage`, it is only read, so that several engines can agree on it."""
        outcome: Future[Failure | None] = Future()
        load = Load(key, source, outcome, is_kept=keep, replaces=replace, stage=stage or None)
        if not replace and (version := self.cpu_cache.current.get(key)):
            self.reads.origins.setdefault(key, version.origin)
            self._offer(key)
            outcome.set_result(None)
        elif stage:
            self.reads.start(load)
        else:
            self.reads.enqueue(load)
        return outcome

    def staged(self, stage: str) -> Version | None:
        """None if there was nothing to read."""
        return self._staged[stage][1] if stage in self._staged else None

    def conclude(self, stage: str, is_agreed: bool, open_groups: Sequence[str]) -> Failure | None:
        """`open_groups` have begun on other engines, and keep the version that is replaced."""
        if stage not in self._staged:
            return None
        load, version = self._staged.pop(stage)
        if not is_agreed or (not load.replaces and load.key in self.cpu_cache.current):
            self.commands.append(Drop(version.number))
            return None
        for label in open_groups if load.key in self.reads.identities else ():
            group = self._groups[label]
            if not (group.version or group.digest):
                group.follow(self.cpu_cache.current.get(load.key))
            group.digest = group.digest or (group.version or self.reads.identities[load.key]).digest
        return self._account(load, version.number, self._commit(load, version))

    def remove(self, key: int) -> bool:
        self.reads.forget(key)
        if key not in self.cpu_cache.current:
            return False
        self._retire(key)
        self._trim()
        return True

    def pin(self, key: int) -> bool:
        if (version := self.cpu_cache.current.get(key)) is None:
            raise refusals.not_loaded(key)
        if failure := self._refusal_to_last(key, version, is_pinned=True):
            self._statistics.refusals += 1
            raise AdapterError(f"The adapter {key} cannot be pinned. {failure.message}")
        self.gpu_cache.set_pin(version.number, version.size)
        self._offer(key)
        return True

    def hold(self, version: Version) -> bool:
        """Keeps it in the pool until `let_go`, even if it is replaced. False if it has no room."""
        is_held = self.gpu_cache.claim(version.number, version.size)
        version.bound += is_held
        return is_held

    def let_go(self, version: Version) -> None:
        version.bound -= 1
        self.gpu_cache.release(version.number)
        self._trim()

    def statistics(self) -> dict[str, Any]:
        return self._statistics.beside(self.gpu_cache, self.cpu_cache)

    # The life of a request

    def enter(
        self,
        key: int,
        source: Source,
        must_reload: bool = False,
        group: str | None = None,
        must_be_loaded: bool = False,
    ) -> Lease:
        """The requests of one `group` run on one version. The group lasts until `close`."""
        shared = self._groups[group] if group else None
        lease = Lease(key, source, self.reads.next_number, must_reload, shared, must_be_loaded)
        self._unresolved[key].add(lease)
        self._resolve(lease)
        return lease

    def close(self, labels: Sequence[str]) -> None:
        """These groups get no more requests. Those that they have still agree."""
        for label in labels:
            group = self._groups.pop(label, None) or Group()
            version, group.is_open = group.version, False
            group.follow(None)
            if version in self.cpu_cache.retired:
                self._trim()

    def admit(self, lease: Lease, step: int) -> bool:
        """Whether the request may run on `lease.version`. If it never will, see its `failure`."""
        if lease.first_asked is None:
            lease.first_asked = time.monotonic()
        if lease.failure:
            return False
        if (version := lease.version or self._resolve(lease)) is None:
            self._read_for(lease)
            return False
        if not (lease.has_slot or self._claim_slot(lease, version, step)):
            return False
        if version.number in self.gpu_cache.arriving:
            return False
        if not lease.has_run:
            lease.has_run = True
            self._statistics.wait_seconds.add(time.monotonic() - lease.first_asked)
        return True

    def suspend(self, lease: Lease) -> None:
        """The request keeps its version, but does not run for a while."""
        if lease.has_slot and lease.version:
            lease.has_slot, lease.blocked_at_step = False, None
            self.gpu_cache.release(lease.version.number)

    def leave(self, lease: Lease) -> None:
        version = lease.version
        self._detach(lease)
        if version and not version.bound:
            self._trim()

    def _detach(self, lease: Lease) -> None:
        self.suspend(lease)
        if version := lease.version:
            version.leases.remove(lease)
            version.bound -= lease.is_bound
            lease.version, lease.is_bound = None, False
            if not version.leases:
                self._awaited.discard(version)
            is_urgent = version.number == self.gpu_cache.urgent
            if is_urgent and all(one.blocked_at_step is None for one in version.leases):
                self.gpu_cache.give_up(version.number)
        elif waiting := self._unresolved.get(lease.key):
            waiting.discard(lease)
            if not waiting:
                del self._unresolved[lease.key]

    def _fail(self, lease: Lease, failure: Failure) -> None:
        self._detach(lease)
        lease.failure = failure

    def _refuse(self, lease: Lease, failure: Failure) -> None:
        self._statistics.refusals += 1
        self._fail(lease, failure)

    def _current_for(self, lease: Lease) -> Version | None:
        version = self.cpu_cache.current.get(lease.key)
        if version is None or (lease.must_reload and version.confirmed_by < lease.next_read):
            return None
        is_loaded_by_id = lease.key in self.reads.origins and not lease.must_reload
        is_own = version.origin == (lease.source.name, lease.source.path)
        return version if is_loaded_by_id or is_own else None

    def _resolve(self, lease: Lease) -> Version | None:
        group = lease.group
        if (version := (group and group.version) or self._current_for(lease)) is None:
            return None
        self._detach(lease)
        lease.version = version
        version.leases.add(lease)
        if group and group.is_open:
            group.follow(version)
        if version is self.cpu_cache.current.get(lease.key):
            self.cpu_cache.touch(lease.key)
        return version

    def _claim_slot(self, lease: Lease, version: Version, step: int) -> bool:
        gpu_cache, since = self.gpu_cache, lease.blocked_at_step
        failure = None
        if lease.group and lease.group.digest not in (None, version.digest):
            failure = refusals.REPLACED_MIDWAY
        elif not gpu_cache.can_ever_fit(version.number, version.size):
            failure = refusals.beside_pins(version.size, gpu_cache.beside_pins)
        if failure:
            self._refuse(lease, failure)
            self._trim()
            return False
        is_overdue = since is not None and step - since >= PATIENCE_STEPS
        if not gpu_cache.claim(version.number, version.size, is_overdue):
            lease.blocked_at_step = step if since is None else since
            return False
        if lease.group:
            lease.group.digest = version.digest
        version.bound += not lease.is_bound
        lease.has_slot = lease.is_bound = True
        lease.blocked_at_step = None
        self._awaited.discard(version)
        return True

    # Reading

    def _read_for(self, lease: Lease) -> None:
        if lease.key in self.reads.queues:
            return
        if lease.must_be_loaded and lease.key in self.reads.removed:
            return self._refuse(lease, refusals.UNLOADED)
        if len(self._awaited) + self.reads.progressing < READ_AHEAD:
            load = Load(lease.key, self.reads.source_for(lease))
            load.is_reload = load.replaces = lease.must_reload
            self.reads.enqueue(load)

    def finish_read(self, number: int, results: Sequence[Shard | Failure]) -> None:
        """With every worker's result."""
        load = self.reads.under_way.pop(number)
        failure = next((one for one in results if isinstance(one, Failure)), None)
        shards = [one for one in results if isinstance(one, Shard)]
        if load.expected and load.expected is not self.reads.identities.get(load.key):
            self.commands.append(Drop(number))  # the id has been replaced or removed meanwhile
            return self.reads.start(load) if load.outcome else self.reads.start_next(load.key)
        if not failure and are_of_different_saves(shards):
            if load.tries < TRIES and load.source.tensors is None:
                self.commands.append(Drop(number))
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
        self.commands.append(Drop(number))
        # A replacement that failed says nothing of the weights that other requests wait for.
        is_replacement = load.replaces and load.key in self.reads.identities
        for lease in list(self._unresolved.get(load.key, ())):
            is_for_it = not load.expected if lease.must_reload else not is_replacement
            is_same_path = self.reads.source_for(lease).path == load.source.path
            if is_for_it and is_same_path and lease.next_read <= number:
                self._fail(lease, failure)
        return failure

    def _is_pinned(self, key: int) -> bool:
        return (
            key in self.cpu_cache.current
            and self.cpu_cache.current[key].number in self.gpu_cache.pinned
        )

    def _refusal(self, load: Load, version: Version) -> Failure | None:
        if not fits(version.size, self.gpu_cache.capacity):
            return refusals.larger_than_pool(version.size, self.gpu_cache.capacity)
        is_pinned = self._is_pinned(load.key)
        must_last = load.is_kept or is_pinned
        return self._refusal_to_last(load.key, version, is_pinned) if must_last else None

    def _commit(self, load: Load, version: Version) -> Failure | None:
        key, old, is_pinned = (
            load.key,
            self.cpu_cache.current.get(load.key),
            self._is_pinned(load.key),
        )
        if failure := self._refusal(load, version):
            return failure

        self.reads.remember(load, Identity(version.origin, version.digest, version.location))
        if old and old.digest == version.digest:  # its requests can go on sharing one slot
            self.commands.append(Drop(version.number))
            old.origin, old.confirmed_by, version = version.origin, version.number, old
        else:
            if old:
                self._retire(key)
            self.cpu_cache.current[key] = version
            self.gpu_cache.set_pin(version.number, version.size if is_pinned else None)
        version.is_kept = load.is_kept

        self.cpu_cache.touch(key)
        resolved = [self._resolve(one) for one in list(self._unresolved.get(key, ()))]
        if any(resolved) and len(self._awaited) < READ_AHEAD:
            self._awaited.add(version)
        self._trim()
        if load.outcome:
            self._offer(key)
        return None

    def _refusal_to_last(self, key: int, version: Version, is_pinned: bool) -> Failure | None:
        """Of a version that is to be pinned, or else kept, in place of the id's present one."""
        others = [one for other, one in self.cpu_cache.current.items() if other != key]
        pinned = [one for one in others if one.number in self.gpu_cache.pinned]
        room = left(self.gpu_cache.capacity, (one.size for one in pinned))
        if is_pinned and not fits(version.size, room):
            return refusals.beside_pins(version.size, room)
        lasting = [one.cpu_size for one in others if one.is_kept or one in pinned]
        size, room = version.cpu_size, left(self.cpu_cache.capacity, lasting)
        return None if fits(size, room) else refusals.beside_lasting(size, room)

    # The pool and CPU memory

    def _offer(self, key: int) -> None:
        self.cpu_cache.touch(key)
        if not self.is_asleep:
            self.gpu_cache.offer(
                self.cpu_cache.current[key].number, self.cpu_cache.current[key].size
            )

    def finish_placing(self, number: int, failure: Failure | None) -> None:
        self.gpu_cache.arrive(number)
        if failure:
            self._statistics.refusals += 1
            (version,) = (one for one in self.cpu_cache if one.number == number)
            for group in list(version.groups):
                group.follow(None)
            for lease in list(version.leases):
                self._fail(lease, failure)
            for key in [key for key, one in self.cpu_cache.current.items() if one is version]:
                self._retire(key)
        self._trim()

    def _retire(self, key: int) -> None:
        self.gpu_cache.set_pin(self.cpu_cache.current[key].number, None)
        self.cpu_cache.retire(key)

    def _is_needed(self, version: Version) -> bool:
        number, gpu_cache = version.number, self.gpu_cache
        is_expected = version in self._awaited or number == gpu_cache.urgent
        return (
            bool(version.bound) or is_expected or number in (*gpu_cache.arriving, *gpu_cache.pinned)
        )

    def _trim(self) -> None:
        surplus, evicted = self.cpu_cache.take_surplus(self._is_needed)
        self._statistics.host_evictions += evicted
        for version in surplus:
            self.gpu_cache.evict(version.number)
            self.commands.append(Drop(version.number))
            for group in list(version.groups):
                group.follow(None)
            for lease in list(version.leases):
                self._detach(lease)
                self._unresolved[lease.key].add(lease)
