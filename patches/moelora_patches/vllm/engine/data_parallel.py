"""Admission under data parallelism, where each engine's experts also serve the others' tokens.

Tokens travel with their slot's number, so a slot must mean one version everywhere. Engines
therefore take and free slots only as the front end says, in one order, and a version keeps its
slot until no engine has a request on it. As a check, each engine posts its slots, and the digests
of what it read, in the store that the engines share.
"""

import json
import time
from collections import Counter
from typing import Any

from moelora_patches.vllm.engine.admission import Admission
from moelora_patches.vllm.engine.workers import Workers
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling import refusals
from moelora_plugin.scheduling.capacity import fits, left
from moelora_plugin.scheduling.messages import Failure, Source
from moelora_plugin.scheduling.refusals import DIFFERENT_SAVES, FIXED_AT_START, refusal_message
from moelora_plugin.scheduling.versions import Version

_PATIENCE_SECONDS = 60  # for an engine that is still loading
_NO_ROOM = (
    "Under data parallelism, every loaded adapter stays in the pool, as does one that is being "
    "replaced, and they leave no room for it. Unload one, or raise --max-loras and MOELORA_POOL_GB."
)


class DataParallelAdmission(Admission):
    def __init__(self, workers: Workers, core: Any) -> None:
        super().__init__(workers, core.scheduler)
        parallel = core.vllm_config.parallel_config
        self._store, self._rank = getattr(core, "dp_store", None), parallel.data_parallel_rank
        self._engines, self._current = (
            parallel.data_parallel_size,
            self._adapter_scheduler.cpu_cache.current,
        )
        # The versions in the pool, each with the name that all engines have for it.
        self._held: dict[Version, str] = {}
        self._loads: Counter[int] = Counter()  # by id
        self._agreed: set[Version] = set()
        self._first_asked: dict[Version, float] = {}
        self._has_served = False

    def _check_load(self, name: str) -> None:
        self.workers.catch_up()
        if self._store is None:
            reason = "Data parallelism needs engine processes. Use vllm serve, or the default LLM."
        elif self.workers.is_asleep:
            reason = "Under data parallelism, adapters go to the pool at once. Call wake_up first."
        else:
            return
        raise AdapterError(refusal_message(name, reason))

    def _hold_and_post(self, key: int) -> None:
        if (version := self._current.get(key)) is None or version in self._held:
            return
        if not self._adapter_scheduler.hold(version):
            super().remove_lora(key)
            raise AdapterError(refusal_message(version.origin[0], _NO_ROOM))
        self._loads[key] += 1
        name = self._held[version] = f"{key}/{self._loads[key]}"
        while version.number in self._adapter_scheduler.gpu_cache.arriving:
            self.workers.exchange()
        post = [*version.origin, self.workers.slot_of(version.number), version.saved_digest.hex()]
        assert self._store is not None
        self._store.set(f"moelora/{name}/{self._rank}", json.dumps(post))

    def _load(self, key: int, source: Source, replace: bool, keep: bool = False) -> bool:
        """From a caller that has only this engine."""
        if key in self._current and not replace:
            return True
        if key in self._current or self._has_served:
            raise AdapterError(refusal_message(source.name, FIXED_AT_START))
        self._check_load(source.name)
        with self.workers.waiting():
            super()._load(key, source, replace, keep)
            self._hold_and_post(key)
        return True

    def make_room(self, label: str, key: int, replace: bool, spent: list[str]) -> Any:
        scheduler, staged = self._adapter_scheduler, self._adapter_scheduler.staged(label)
        for version in [one for one, name in self._held.items() if name in spent]:
            self._release(version)
        self.workers.exchange()
        current = self._current.values()
        idle = [one for one in self._held if not (one in current or one.leases or one.groups)]
        if idle:  # an aborted request's last step may still be under way
            self.workers.slot_of(idle[0].number)
        old, has_room = self._current.get(key), True
        if staged and not (old and (not replace or old.digest == staged.digest)):
            self._check_load(staged.origin[0])
            capacity = scheduler.gpu_cache.capacity
            if not fits(staged.size, left(capacity, (one.size for one in current))):
                raise AdapterError(refusal_message(staged.origin[0], _NO_ROOM))
            has_room = fits(staged.size, left(capacity, (one.size for one in self._held)))
        return has_room, [self._held[one] for one in idle]

    def _release(self, version: Version) -> None:
        assert self._store is not None
        self._store.delete_key(f"moelora/{self._held.pop(version)}/{self._rank}")
        self._agreed.discard(version)
        self._first_asked.pop(version, None)
        self._adapter_scheduler.let_go(version)

    def conclude(self, label: str, key: int, name: str, is_agreed: bool, groups: list[str]) -> None:
        with self.workers.waiting():
            super().conclude(label, key, name, is_agreed, groups)
            self._hold_and_post(key)

    def admits(self, request: Any, step: int) -> bool:
        self._has_served = True
        if request.request_id not in self._leases:
            self.enter(request)
        lease = self._leases[request.request_id]
        if lease.version is None:  # it would be read for this engine alone
            failure = refusals.UNLOADED if lease.must_be_loaded else Failure(FIXED_AT_START)
        else:
            failure = self._compare(lease.version)
        if failure:
            self._fail(request, lease.source.name, failure)
        return lease.version in self._agreed and super().admits(request, step)

    def _compare(self, version: Version) -> Any:
        """Why the engines will not agree on the version. None if they do, or still may."""
        if version in self._agreed:
            return None
        assert self._store is not None
        posts = [f"moelora/{self._held[version]}/{rank}" for rank in range(self._engines)]
        if not self._store.check(posts):
            waited = time.monotonic() - self._first_asked.setdefault(version, time.monotonic())
            lacking = Failure(f"Not every data-parallel rank has loaded it. {FIXED_AT_START}")
            return lacking if waited > _PATIENCE_SECONDS else None
        held = [json.loads(self._store.get(post)) for post in posts]
        if len({digest for *_, digest in held}) > 1:
            return DIFFERENT_SAVES
        if any(one != held[0] for one in held):
            return Failure(
                "The data-parallel ranks hold it under different names, paths or slots. "
                "Give each the same adapters, in the same order."
            )
        self._agreed.add(version)
        return None
