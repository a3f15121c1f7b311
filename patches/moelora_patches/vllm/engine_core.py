"""The engine's and the scheduler's methods, as they pass through the gate."""

import functools
import time
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCoreProc

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.gate import Gate
from moelora_patches.vllm.release import since
from moelora_patches.vllm.shared_gate import SharedGate
from moelora_patches.vllm.workers import Workers
from moelora_plugin.errors import SetupError

_CALLS = ("statistics", "deliver", "load_delivered", "stage", "conclude", "close_groups")
_POLL_SECONDS = 0.001


def existing_gate(scheduler: Any) -> Gate | None:
    return getattr(scheduler, "_moelora_gate", None)


def _gate_of(core: Any) -> Gate | None:
    """Made on first use: the plugin may load only once the engine's constructor has started."""
    # Older hosts call their workers before they have a scheduler.
    if core.vllm_config.lora_config is None or not hasattr(core, "scheduler"):
        return None
    if existing_gate(core.scheduler) is None:
        # In the caller's process nothing runs between calls, and batches must be repeatable.
        # Before 0.17, the engine's loop cannot await an answer beside its steps.
        waits = not (isinstance(core, EngineCoreProc) and since("0.17"))
        workers = Workers(core.model_executor, core.scheduler, waits)
        is_shared = workers.serve_other_engines()
        gate = SharedGate(workers, core) if is_shared else Gate(workers, core.scheduler)
        core.scheduler._moelora_gate = gate
    return core.scheduler._moelora_gate


def moelora_call(core: Any, method: str, arguments: list[Any]) -> Any:
    """What our code in the front end asks of the engine."""
    if (gate := _gate_of(core)) is None:
        raise SetupError("This engine has no LoRA. Start it with enable_lora=True.")
    assert method in _CALLS
    return getattr(gate, method)(*arguments)


def decorate_add_lora(host_add_lora: HostMethod) -> HostMethod:
    @functools.wraps(host_add_lora)
    def add_lora(core: Any, lora_request: LoRARequest) -> Any:
        gate = _gate_of(core)
        return gate.add_lora(lora_request) if gate else host_add_lora(core, lora_request)

    return add_lora


def decorate_lora_call(host_method: HostMethod) -> HostMethod:
    """The gate has a method of the same name."""

    @functools.wraps(host_method)
    def call(core: Any, *arguments: Any, **options: Any) -> Any:
        if gate := _gate_of(core):
            return getattr(gate, host_method.__name__)(*arguments, **options)
        return host_method(core, *arguments, **options)

    return call


def decorate_worker_call(host_call: HostMethod) -> HostMethod:
    @functools.wraps(host_call)
    def collective_rpc(core: Any, *arguments: Any, **options: Any) -> Any:
        answers = host_call(core, *arguments, **options)
        if gate := _gate_of(core):
            gate.workers.adopt_their_changes()
        return answers

    return collective_rpc


def decorate_sleep(host_sleep: HostMethod) -> HostMethod:
    @functools.wraps(host_sleep)
    def sleep(core: Any, *arguments: Any, **options: Any) -> Any:
        _gate_of(core)  # while the workers can still be asked for their sizes
        return host_sleep(core, *arguments, **options)

    return sleep


def decorate_add_request(host_add_request: HostMethod) -> HostMethod:
    @functools.wraps(host_add_request)
    def add_request(core: Any, request: Any, *arguments: Any, **options: Any) -> None:
        host_add_request(core, request, *arguments, **options)
        # Else it was aborted at once, or only adds input to a request that streams it.
        is_new = core.scheduler.requests.get(request.request_id) is request
        if (
            request.lora_request
            and is_new
            and not request.is_finished()
            and (gate := _gate_of(core))
        ):
            gate.enter(request)

    return add_request


def decorate_post_step(host_post_step: HostMethod) -> HostMethod:
    @functools.wraps(host_post_step)
    def post_step(core: Any, model_executed: bool) -> None:
        host_post_step(core, model_executed)
        if (gate := existing_gate(core.scheduler)) and gate.workers.are_busy:
            gate.workers.exchange()
            if gate.workers.are_busy and not (model_executed or core.scheduler.has_requests()):
                time.sleep(_POLL_SECONDS)

    return post_step


def decorate_has_work(host_has_work: HostMethod) -> HostMethod:
    """A load keeps the loop turning. So a pause, and with it a sleep, waits for the load."""

    @functools.wraps(host_has_work)
    def has_work(core: Any) -> bool:
        if host_has_work(core):
            return True
        gate = existing_gate(core.scheduler)
        is_loading = gate is not None and gate.workers.are_busy
        return is_loading and (not since("0.18") or core.is_running())

    return has_work


def decorate_is_ready(host_is_ready: HostMethod) -> HostMethod:
    @functools.wraps(host_is_ready)
    def is_ready(scheduler: Any, request: Any) -> bool:
        gate = request.lora_request and existing_gate(scheduler)
        if host_is_ready(scheduler, request):
            return not gate or gate.admits(request, scheduler.current_step)
        if gate:
            gate.pass_over(request)
        return False

    return is_ready


def decorate_free_request(host_free: HostMethod) -> HostMethod:
    @functools.wraps(host_free)
    def free_request(scheduler: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if request.lora_request and (gate := existing_gate(scheduler)):
            gate.leave(request)
        return host_free(scheduler, request, *arguments, **options)

    return free_request
