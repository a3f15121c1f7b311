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

from moelora_patches.vllm.manager import logger
from moelora_patches.vllm.release import since
from moelora_patches.vllm.requests import VersionRequest, group_of, source_of
from moelora_patches.vllm.workers import Workers
from moelora_plugin.errors import AdapterError
from moelora_plugin.residency.orders import Deliver, Delivered, Failure, Source
from moelora_plugin.residency.refusals import CHECKPOINTED, refusal_message
from moelora_plugin.residency.versions import Ticket, Version
from moelora_plugin.tools.terminal import printable


def _message(name: str, failure: Failure) -> str:
    return refusal_message(name, failure.message) if failure.is_adapters_fault else failure.message


def _error(name: str, failure: Failure) -> Exception:
    return (AdapterError if failure.is_adapters_fault else RuntimeError)(_message(name, failure))


class Gate:
    def __init__(self, workers: Workers, scheduler: Any) -> None:
        self.workers = workers
        self._ledger, self._scheduler = self.workers.ledger, weakref.proxy(scheduler)
        self._tickets: dict[str, Ticket] = {}  # by request id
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
                self.deliver(source.tensors.parcel, 0, None)
            raise _error(source.name, CHECKPOINTED)
        self.workers.catch_up()
        load = self._ledger.load(key, source, replace=replace, keep=keep)
        return self._answer(source.name, load, lambda: True)

    def stage(
        self, label: str, key: int, name: str, path: str, replace: bool, parcel: str | None
    ) -> Any:
        """The first half of a load on several engines. Answers with the digest of what it read."""
        self.workers.catch_up()
        source = Source(name, path, Delivered(parcel) if parcel else None, is_compared=True)
        load = self._ledger.load(key, source, replace=replace, keep=bool(parcel), stage=label)
        return self._answer(name, load, lambda: self._ledger.staged_digest(label))

    def conclude(self, label: str, key: int, name: str, is_agreed: bool, groups: list[str]) -> None:
        self.workers.catch_up()
        failure = self._ledger.conclude(label, is_agreed, groups)
        self.workers.exchange()
        if failure:
            raise _error(name, failure)

    def close_groups(self, labels: list[str]) -> None:
        self._ledger.close(labels)
        if self._ledger.orders:
            self.workers.exchange()

    def add_lora(self, request: LoRARequest) -> Any:
        return self._load(request.lora_int_id, source_of(request), request.load_inplace)

    def deliver(self, parcel: str, size: int, piece: bytes | None) -> None:
        self._ledger.orders.append(Deliver(parcel, size, piece))
        self.workers.exchange()

    def load_delivered(self, key: int, name: str, path: str, parcel: str) -> Any:
        return self._load(key, Source(name, path, Delivered(parcel)), replace=True, keep=True)

    def remove_lora(self, lora_id: int) -> bool:
        self.workers.catch_up()
        was_loaded = self._ledger.remove(lora_id)
        self.workers.exchange()
        return was_loaded

    def pin_lora(self, lora_id: int) -> bool:
        self.workers.catch_up()
        self._ledger.pin(lora_id)
        self.workers.exchange()
        return True

    def list_loras(self) -> set[int]:
        self.workers.catch_up()
        return set(self._ledger.shelf.current)

    def statistics(self) -> dict[str, Any]:
        return self._ledger.statistics()

    def enter(self, request: Any) -> None:
        self.workers.catch_up()
        adapter = request.lora_request
        self._tickets[request.request_id] = self._ledger.enter(
            adapter.lora_int_id, source_of(adapter), adapter.load_inplace, *group_of(adapter)
        )

    def admits(self, request: Any, step: int) -> bool:
        """Asked of each waiting request as the scheduler reaches it."""
        if request.request_id not in self._tickets:  # it was handed straight to the scheduler
            self.enter(request)
        ticket, workers = self._tickets[request.request_id], self.workers
        while not self._ledger.admit(ticket, step):
            if ticket.failure:
                self._fail(request, ticket.source.name, ticket.failure)
                return False
            if not (workers.waits and workers.are_busy):
                return False
            workers.exchange()
        assert ticket.version is not None
        self._bind(request, ticket, ticket.version)
        return True

    def _fail(self, request: Any, name: str, failure: Failure) -> None:
        message = _message(name, failure)
        if failure is not self._logged:  # once for all the requests that waited for one read
            self._logged = failure
            logger.error("%s", printable(message))
        if not since("0.33"):
            self.failed[request] = message
            return
        # The host's way to fail a waiting request alone, made for grammars.
        code = "validation_error" if failure.is_adapters_fault else "adapter_error"
        error = outputs.RequestError(code, message)
        self._scheduler.grammar_compile_error_reqs[request.request_id] = error

    def _bind(self, request: Any, ticket: Ticket, version: Version) -> None:
        """From here on, the host's caches know the request by its weights."""
        is_changed = not isinstance(request.lora_request, VersionRequest)
        if is_changed:
            name, number = ticket.source.name, version.number
            request.lora_request = VersionRequest(name, number, version.digest, key=ticket.key)
        if self._scheduler.lora_config.enable_tower_connector_lora:
            for index, feature in enumerate(request.mm_features):  # streamed input adds more
                if not feature.identifier.startswith(version.digest):
                    salted = f"{version.digest}:{feature.identifier}"
                    request.mm_features[index] = dataclasses.replace(feature, identifier=salted)
                    is_changed = True
        if is_changed:
            request.block_hashes.clear()
            if since("0.16"):
                request.update_block_hashes()
            elif request.get_hash_new_full_blocks:
                request.block_hashes.extend(request.get_hash_new_full_blocks())

    def pass_over(self, request: Any) -> None:
        """A request that waits for its client's input must not keep others out of the pool."""
        is_idle = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        if is_idle and (ticket := self._tickets.get(request.request_id)):
            self._ledger.stand(ticket)

    def leave(self, request: Any) -> None:
        if ticket := self._tickets.pop(request.request_id, None):
            self._ledger.leave(ticket)
