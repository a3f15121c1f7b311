"""Admission under data parallelism, where each engine's experts also serve the others' tokens.

Tokens travel with their slot's number, so a slot must mean one adapter everywhere, at all times.
Adapters are therefore pinned for good, and each engine posts its slots, and the digests of what
it read, in the store that the engines share.
"""

import json
import time
from typing import Any

from moelora_patches.vllm.engine.admission import Admission
from moelora_patches.vllm.engine.requests import VersionRequest
from moelora_patches.vllm.engine.workers import Workers
from moelora_patches.vllm.versions import features
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.messages import Failure, Source
from moelora_plugin.scheduling.refusals import DIFFERENT_SAVES, FIXED_AT_START, refusal_message

_PATIENCE_SECONDS = 60  # for an engine that is still loading


class DataParallelAdmission(Admission):
    def __init__(self, workers: Workers, core: Any) -> None:
        super().__init__(workers, core.scheduler)
        parallel = core.vllm_config.parallel_config
        self._store, self._rank = getattr(core, "dp_store", None), parallel.data_parallel_rank
        self._engines = parallel.data_parallel_size
        self._agreed: set[int] = set()
        self._first_asked: dict[int, float] = {}
        self._has_served = False

    def _check_load(self, key: int, name: str, replace: bool) -> None:
        is_loaded, reason = key in self._adapter_scheduler.cpu_cache.current, None
        if is_loaded and not replace:  # each API server loads the same list
            return
        self.workers.catch_up()
        if is_loaded or (self._has_served and not features.LOADS_ON_ALL_ENGINES_IN_TURN):
            reason = FIXED_AT_START
        elif self._store is None:
            reason = "Data parallelism needs engine processes. Use vllm serve, or the default LLM."
        elif self.workers.is_asleep:
            reason = "Under data parallelism, adapters go to the pool at once. Call wake_up first."
        if reason:
            raise AdapterError(refusal_message(name, reason))

    def _pin_and_post(self, key: int) -> None:
        version = self._adapter_scheduler.cpu_cache.current.get(key)
        if version is None or version.number in self._adapter_scheduler.gpu_cache.pinned:
            return
        try:
            super().pin_lora(key)
        except AdapterError as error:
            super().remove_lora(key)
            raise AdapterError(refusal_message(version.origin[0], str(error))) from None
        while version.number in self._adapter_scheduler.gpu_cache.arriving:
            self.workers.exchange()
        post = [*version.origin, self.workers.slot_of(version.number), version.saved_digest.hex()]
        assert self._store is not None
        self._store.set(f"moelora/{key}/{self._rank}", json.dumps(post))

    def _load(self, key: int, source: Source, replace: bool, keep: bool = False) -> bool:
        self._check_load(key, source.name, replace)
        with self.workers.waiting():
            super()._load(key, source, replace, keep)
            self._pin_and_post(key)
        return True

    def stage(
        self, label: str, key: int, name: str, path: str, replace: bool, payload: str | None
    ) -> Any:
        try:
            self._check_load(key, name, replace)
        except AdapterError:
            if payload:
                self.deliver(payload, 0, None)
            raise
        return super().stage(label, key, name, path, replace, payload)

    def conclude(self, label: str, key: int, name: str, is_agreed: bool, groups: list[str]) -> None:
        with self.workers.waiting():
            super().conclude(label, key, name, is_agreed, groups)
            self._pin_and_post(key)

    def remove_lora(self, lora_id: int) -> bool:
        if version := self._adapter_scheduler.cpu_cache.current.get(lora_id):
            raise AdapterError(refusal_message(version.origin[0], FIXED_AT_START))
        return False

    def admits(self, request: Any, step: int) -> bool:
        self._has_served, adapter = True, request.lora_request
        if not isinstance(adapter, VersionRequest):  # or it has been admitted before
            key = adapter.lora_int_id
            is_loaded = (
                key in self._adapter_scheduler.cpu_cache.current and not adapter.load_inplace
            )
            if reason := self._compare(key) if is_loaded else FIXED_AT_START:
                self._fail(request, adapter.lora_name, Failure(reason))
            if reason or key not in self._agreed:
                return False
        return super().admits(request, step)

    def _compare(self, key: int) -> str | None:
        """Why the engines will not agree on the adapter. None if they do, or still may."""
        if key in self._agreed:
            return None
        assert self._store is not None
        posts = [f"moelora/{key}/{rank}" for rank in range(self._engines)]
        if not self._store.check(posts):
            waited = time.monotonic() - self._first_asked.setdefault(key, time.monotonic())
            lacking = f"Not every data-parallel rank has loaded it. {FIXED_AT_START}"
            return lacking if waited > _PATIENCE_SECONDS else None
        held = [json.loads(self._store.get(post)) for post in posts]
        if len({digest for *_, digest in held}) > 1:
            return DIFFERENT_SAVES.message
        if any(one != held[0] for one in held):
            return (
                "The data-parallel ranks hold it under different names, paths or slots. "
                "Give each the same adapters, in the same order."
            )
        self._agreed.add(key)
        return None
