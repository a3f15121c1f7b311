"""No request is scheduled before every worker has its adapter in the pool.

vLLM loads inside the model step, where decoding waits for it and a bad file ends the engine.
"""

import dataclasses
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm import outputs
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from moelora_patches.vllm.engine import kv_transfer
from moelora_patches.vllm.engine.requests import VersionRequest, group_of, reloads, source_of
from moelora_patches.vllm.engine.workers import Workers
from moelora_patches.vllm.versions import features
from moelora_patches.vllm.worker.manager import logger
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.messages import Deliver, Delivered, Failure, Source
from moelora_plugin.scheduling.refusals import CHECKPOINTED, refusal_message
from moelora_plugin.scheduling.versions import Lease, Version
from moelora_plugin.terminal import printable


def _message(name: str, failure: Failure) -> str:
    return refusal_message(name, failure.message) if failure.is_adapters_fault else failure.message


def _error(name: str, failure: Failure) -> Exception:
    return (AdapterError if failure.is_adapters_fault else RuntimeError)(_message(name, failure))


class Admission:
    """Connects vLLM's requests and LoRA calls to the adapter scheduler, in the engine core."""

    def __init__(self, workers: Workers, scheduler: Any) -> None:
        self.workers = workers
        self._adapter_scheduler, self._scheduler = (
            self.workers.adapter_scheduler,
            weakref.proxy(scheduler),
        )
        self._leases: dict[str, Lease] = {}  # by request id
        self._logged: Failure | None = None
        self.failed: dict[Any, str] = {}  # requests and why, where the host cannot end them

    def _answer(self, name: str, load: "Future[Failure | None]", value: Callable[[], Any]) -> Any:
        """The value, or else a future of it, which the engine's loop awaits beside its steps."""
        answer: Future[Any] = Future()

        def pass_on(outcome: "Future[Failure | None]") -> None:
            if failure := outcome.result():
                answer.set_exception(_error(name, failure))
            else:
                answer.set_result(value())

        load.add_done_callback(pass_on)
        self.workers.exchange()
        return answer.result() if answer.done() else answer

    def _load(self, key: int, source: Source, replace: bool, keep: bool = False) -> Any:
        if self.workers.are_frozen:
            if isinstance(source.tensors, Delivered):
                self.deliver(source.tensors.payload, 0, None)
            raise _error(source.name, CHECKPOINTED)
        self.workers.catch_up()
        load = self._adapter_scheduler.load(key, source, replace=replace, keep=keep)
        return self._answer(source.name, load, lambda: True)

    def stage(
        self, label: str, key: int, name: str, path: str, replace: bool, payload: str | None
    ) -> Any:
        """The first half of a load on several engines. Answers with the digest of what it read."""
        self.workers.catch_up()
        source = Source(name, path, Delivered(payload) if payload else None, is_compared=True)
        load = self._adapter_scheduler.load(
            key, source, replace=replace, keep=bool(payload), stage=label
        )
        staged = self._adapter_scheduler.staged
        return self._answer(name, load, lambda: (one := staged(label)) and one.saved_digest)

    def make_room(self, label: str, key: int, replace: bool, spent: list[str]) -> Any:
        """Whether it has room for what is staged, and the old versions that it no longer needs.

        `spent` are those that no engine needs. An engine whose pool is its own makes room later.
        """
        return True, []

    def conclude(self, label: str, key: int, name: str, is_agreed: bool, groups: list[str]) -> None:
        self.workers.catch_up()
        failure = self._adapter_scheduler.conclude(label, is_agreed, groups)
        self.workers.exchange()
        if failure:
            raise _error(name, failure)

    def close_groups(self, labels: list[str]) -> None:
        self._adapter_scheduler.close(labels)
        if self._adapter_scheduler.commands:
            self.workers.exchange()

    def add_lora(self, request: LoRARequest) -> Any:
        return self._load(request.lora_int_id, source_of(request), reloads(request))

    def deliver(self, payload: str, size: int, piece: bytes | None) -> None:
        self._adapter_scheduler.commands.append(Deliver(payload, size, piece))
        self.workers.exchange()

    def process_on(self, gpu: str) -> int:
        """The id of the only worker, if it can take a payload on this GPU. Else 0."""
        return 0 if self.workers.are_frozen else self.workers.ask_first("process_on", gpu)

    def deliver_whole(self, payload: str, stream: Any) -> bool:
        return self.workers.ask_first("receive_whole", payload, stream)

    def load_delivered(self, key: int, name: str, path: str, payload: str) -> Any:
        return self._load(key, Source(name, path, Delivered(payload)), replace=True, keep=True)

    def remove_lora(self, lora_id: int) -> bool:
        self.workers.catch_up()
        was_loaded = self._adapter_scheduler.remove(lora_id)
        self.workers.exchange()
        return was_loaded

    def pin_lora(self, lora_id: int) -> bool:
        self.workers.catch_up()
        self._adapter_scheduler.pin(lora_id)
        self.workers.exchange()
        return True

    def list_loras(self) -> set[int]:
        self.workers.catch_up()
        return set(self._adapter_scheduler.cpu_cache.current)

    def statistics(self) -> dict[str, Any]:
        return self._adapter_scheduler.statistics()

    def enter(self, request: Any) -> None:
        self.workers.catch_up()
        adapter = request.lora_request
        self._leases[request.request_id] = self._adapter_scheduler.enter(
            adapter.lora_int_id, source_of(adapter), reloads(adapter), *group_of(adapter)
        )

    def admits(self, request: Any, step: int) -> bool:
        """Asked of each waiting request as the scheduler reaches it."""
        if request.request_id not in self._leases:  # it was handed straight to the scheduler
            self.enter(request)
        lease, workers = self._leases[request.request_id], self.workers
        while not self._adapter_scheduler.admit(lease, step):
            if lease.failure:
                self._fail(request, lease.source.name, lease.failure)
                return False
            if not (workers.waits and workers.are_busy):
                return False
            workers.exchange()
        assert lease.version is not None
        if failure := kv_transfer.check_adapter(request, lease.version.cache_key):
            self._fail(request, lease.source.name, failure)
            return False
        self._bind(request, lease, lease.version)
        return True

    def _fail(self, request: Any, name: str, failure: Failure) -> None:
        message = _message(name, failure)
        if failure is not self._logged:  # once for all the requests that waited for one read
            self._logged = failure
            logger.error("%s", printable(message))
        if not features.HAS_REQUEST_ERRORS:
            self.failed[request] = message
            return
        # The host's way to fail a waiting request alone, made for grammars.
        code = "validation_error" if failure.is_adapters_fault else "adapter_error"
        error = outputs.RequestError(code, message)
        self._scheduler.grammar_compile_error_reqs[request.request_id] = error

    def _bind(self, request: Any, lease: Lease, version: Version) -> None:
        """From here on, the host's caches know the request by its weights."""
        is_changed = not isinstance(request.lora_request, VersionRequest)
        if is_changed:
            name, number = lease.source.name, version.number
            request.lora_request = VersionRequest(name, number, version.cache_key, key=lease.key)
        if self._scheduler.lora_config.enable_tower_connector_lora:
            for index, feature in enumerate(request.mm_features):  # streamed input adds more
                if not feature.identifier.startswith(version.digest):
                    salted = f"{version.digest}:{feature.identifier}"
                    request.mm_features[index] = dataclasses.replace(feature, identifier=salted)
                    is_changed = True
        if is_changed:
            request.block_hashes.clear()
            if features.REHASHES_BLOCKS:
                request.update_block_hashes()
            elif request.get_hash_new_full_blocks:
                request.block_hashes.extend(request.get_hash_new_full_blocks())

    def pass_over(self, request: Any) -> None:
        """A request that waits for its client's input must not keep others out of the pool."""
        is_idle = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        if is_idle and (lease := self._leases.get(request.request_id)):
            self._adapter_scheduler.suspend(lease)

    def leave(self, request: Any) -> None:
        if lease := self._leases.pop(request.request_id, None):
            self._adapter_scheduler.leave(lease)
