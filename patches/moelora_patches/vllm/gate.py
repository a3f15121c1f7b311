"""No request is scheduled before every worker has loaded its adapter.

vLLM loads inside the model step, where a bad file ends the engine. Even outside a step, an
exception in one of several workers leaves the answers of the others unread. So workers load in
two rounds, and return their failures as values.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.manager import logger
from moelora_patches.vllm.refusals import refusal_message
from moelora_plugin.errors import AdapterError
from moelora_plugin.tools.terminal import printable


@dataclass(frozen=True)
class _Failure:
    message: str
    is_adapters_fault: bool


def _on_worker(worker: Any, method: str, *arguments: object) -> object:
    try:
        return getattr(worker.model_runner.lora_manager, method)(*arguments)
    except (AdapterError, LoRAAdapterNotFoundError) as error:
        return _Failure(str(error), is_adapters_fault=True)
    except Exception as error:
        logger.exception("Loading an adapter failed.")
        return _Failure(repr(error), is_adapters_fault=False)


def _first_failure(answers: list[object]) -> _Failure | None:
    return next((answer for answer in answers if isinstance(answer, _Failure)), None)


class Gate:
    def __init__(self, executor: Any, scheduler: Any) -> None:
        self._executor, self._scheduler = executor, weakref.proxy(scheduler)
        # Asking other processes waits for the step in flight, so their last answer is kept.
        # A worker in this process is free to ask, and its owner may change it behind our back.
        self._may_remember = not isinstance(executor, UniProcExecutor)
        self._promised: set[int] = set()
        self._step, self._counted = -1, -1
        self._in_use: set[int] = set()
        self._tried: dict[tuple[int, str, bool], _Failure | None] = {}  # in this step
        self._reloaded: weakref.WeakSet[Any] = weakref.WeakSet()

    def forget(self) -> None:
        """The workers' adapters may have changed."""
        self._promised = set()

    def _ask(self, method: str, *arguments: object) -> list[Any]:
        return self._executor.collective_rpc(_on_worker, args=(method, *arguments))

    def _running_adapters(self) -> set[int]:
        running = self._scheduler.running
        return {request.lora_request.lora_int_id for request in running if request.lora_request}

    def _load(self, adapter: LoRARequest, is_explicit: bool) -> _Failure | None:
        in_use, number = self._running_adapters(), adapter.lora_int_id
        if failure := _first_failure(self._ask("prepare", adapter, in_use, is_explicit)):
            self._ask("discard", number, False)
        elif failure := _first_failure(self._ask("commit", adapter, is_explicit)):
            self._ask("discard", number, True)
        self._promised = set.intersection(*map(set, self._ask("promise", in_use)))
        if failure and failure.is_adapters_fault:
            return _Failure(refusal_message(adapter.lora_name, failure.message), True)
        return failure

    def add(self, adapter: LoRARequest) -> bool:
        if failure := self._load(adapter, is_explicit=True):
            raise (AdapterError if failure.is_adapters_fault else RuntimeError)(failure.message)
        return True

    def admits(self, request: Any) -> bool:
        """Asked of each waiting request as the scheduler reaches it."""
        adapter, scheduler = request.lora_request, self._scheduler
        number = adapter.lora_int_id
        must_reload = adapter.load_inplace and request not in self._reloaded
        if self._may_remember and number in self._promised and not must_reload:
            return True
        if self._step != scheduler.current_step:
            self._step, self._counted, self._tried = scheduler.current_step, -1, {}
        if self._counted != len(scheduler.running):
            self._counted, self._in_use = len(scheduler.running), self._running_adapters()
        if number not in self._in_use and len(self._in_use) >= scheduler.lora_config.max_loras:
            return False  # it could not run yet, and loading it would evict an adapter that can

        attempt = number, adapter.lora_path, must_reload
        if attempt not in self._tried or not (self._tried[attempt] or number in self._promised):
            wanted = msgspec.structs.replace(adapter, load_inplace=must_reload)
            self._tried[attempt] = failure = self._load(wanted, is_explicit=False)
            if failure:
                logger.error("%s", printable(failure.message))
        if failure := self._tried[attempt]:
            # The host's way to fail a waiting request alone, made for grammars.
            code = "validation_error" if failure.is_adapters_fault else "adapter_error"
            scheduler.grammar_compile_error_reqs[request.request_id] = RequestError(
                code, failure.message
            )
            return False
        if must_reload:
            self._reloaded.add(request)
        return True


def _gate_of(core: Any) -> Gate | None:
    """Made on first use: the plugin may load only once the engine's constructor has started."""
    if core.vllm_config.lora_config is None:
        return None
    if not hasattr(core.scheduler, "_moelora_gate"):
        core.scheduler._moelora_gate = Gate(core.model_executor, core.scheduler)
    return core.scheduler._moelora_gate


def decorate_add_lora(host_add_lora: HostMethod) -> HostMethod:
    @functools.wraps(host_add_lora)
    def add_lora(core: Any, lora_request: LoRARequest) -> bool:
        gate = _gate_of(core)
        return gate.add(lora_request) if gate else host_add_lora(core, lora_request)

    return add_lora


def decorate_add_request(host_add_request: HostMethod) -> HostMethod:
    @functools.wraps(host_add_request)
    def add_request(core: Any, *arguments: Any, **options: Any) -> Any:
        _gate_of(core)
        return host_add_request(core, *arguments, **options)

    return add_request


def decorate_worker_call(host_method: HostMethod) -> HostMethod:
    """For the engine's other calls that can change what workers hold."""

    @functools.wraps(host_method)
    def call(core: Any, *arguments: Any, **options: Any) -> Any:
        if gate := _gate_of(core):
            gate.forget()
        return host_method(core, *arguments, **options)

    return call


def decorate_is_ready(host_is_ready: HostMethod) -> HostMethod:
    @functools.wraps(host_is_ready)
    def is_ready(scheduler: Any, request: Any) -> bool:
        if not host_is_ready(scheduler, request):
            return False
        gate = request.lora_request and getattr(scheduler, "_moelora_gate", None)
        return not gate or gate.admits(request)

    return is_ready
