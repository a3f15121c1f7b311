"""The engine's and the scheduler's methods, as they pass through admission."""

import functools
import time
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCoreProc

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.engine import kv_transfer
from moelora_patches.vllm.engine.admission import Admission
from moelora_patches.vllm.engine.data_parallel import DataParallelAdmission
from moelora_patches.vllm.engine.requests import VersionRequest
from moelora_patches.vllm.engine.workers import Workers
from moelora_patches.vllm.versions import features
from moelora_plugin.errors import SetupError

_JOINT_LOAD = ("stage", "make_room", "conclude")
_FROM_MEMORY = ("deliver", "process_on", "deliver_whole", "load_delivered")
_CALLS = ("statistics", "close_groups", *_FROM_MEMORY, *_JOINT_LOAD)
_POLL_SECONDS = 0.001


def existing_admission(scheduler: Any) -> Admission | None:
    return getattr(scheduler, "_moelora_admission", None)


def _admission_of(core: Any) -> Admission | None:
    """Made on first use: the plugin may load only once the engine's constructor has started."""
    # Older hosts call their workers before they have a scheduler.
    if core.vllm_config.lora_config is None or not hasattr(core, "scheduler"):
        return None
    if existing_admission(core.scheduler) is None:
        # In the caller's process nothing runs between calls, and batches must be repeatable.
        waits = not (isinstance(core, EngineCoreProc) and features.AWAITS_CALLS_BESIDE_STEPS)
        workers = Workers(core.model_executor, core.scheduler, waits)
        is_shared = workers.serve_other_engines()
        admission = (
            DataParallelAdmission(workers, core)
            if is_shared
            else Admission(workers, core.scheduler)
        )
        core.scheduler._moelora_admission = admission
    return core.scheduler._moelora_admission


def moelora_call(core: Any, method: str, arguments: list[Any]) -> Any:
    """What our code in the front end asks of the engine."""
    if (admission := _admission_of(core)) is None:
        raise SetupError("This engine has no LoRA. Start it with enable_lora=True.")
    assert method in _CALLS
    return getattr(admission, method)(*arguments)


def decorate_add_lora(host_add_lora: HostMethod) -> HostMethod:
    @functools.wraps(host_add_lora)
    def add_lora(core: Any, lora_request: LoRARequest) -> Any:
        admission = _admission_of(core)
        return admission.add_lora(lora_request) if admission else host_add_lora(core, lora_request)

    return add_lora


def decorate_lora_call(host_method: HostMethod) -> HostMethod:
    """Admission has a method of the same name."""

    @functools.wraps(host_method)
    def call(core: Any, *arguments: Any, **options: Any) -> Any:
        if admission := _admission_of(core):
            return getattr(admission, host_method.__name__)(*arguments, **options)
        return host_method(core, *arguments, **options)

    return call


def decorate_worker_call(host_call: HostMethod) -> HostMethod:
    @functools.wraps(host_call)
    def collective_rpc(core: Any, *arguments: Any, **options: Any) -> Any:
        answers = host_call(core, *arguments, **options)
        if admission := _admission_of(core):
            admission.workers.adopt_their_changes()
        return answers

    return collective_rpc


def decorate_sleep(host_sleep: HostMethod) -> HostMethod:
    @functools.wraps(host_sleep)
    def sleep(core: Any, *arguments: Any, **options: Any) -> Any:
        _admission_of(core)  # while the workers can still be asked for their sizes
        return host_sleep(core, *arguments, **options)

    return sleep


def decorate_add_request(host_add_request: HostMethod) -> HostMethod:
    @functools.wraps(host_add_request)
    def add_request(core: Any, request: Any, *arguments: Any, **options: Any) -> None:
        if request.lora_request and core.scheduler.connector is not None:
            # They are made again once the version is known. Some connectors would look these up.
            request.block_hashes.clear()
        host_add_request(core, request, *arguments, **options)
        # Else it was aborted at once, or only adds input to a request that streams it.
        is_new = core.scheduler.requests.get(request.request_id) is request
        if (
            request.lora_request
            and is_new
            and not request.is_finished()
            and (admission := _admission_of(core))
        ):
            admission.enter(request)

    return add_request


def decorate_post_step(host_post_step: HostMethod) -> HostMethod:
    @functools.wraps(host_post_step)
    def post_step(core: Any, model_executed: bool) -> None:
        host_post_step(core, model_executed)
        if (admission := existing_admission(core.scheduler)) and admission.workers.are_busy:
            admission.workers.exchange()
            if admission.workers.are_busy and not (model_executed or core.scheduler.has_requests()):
                time.sleep(_POLL_SECONDS)

    return post_step


def decorate_has_work(host_has_work: HostMethod) -> HostMethod:
    """A load keeps the loop turning. So a pause, and with it a sleep, waits for the load."""

    @functools.wraps(host_has_work)
    def has_work(core: Any) -> bool:
        if host_has_work(core):
            return True
        admission = existing_admission(core.scheduler)
        is_loading = admission is not None and admission.workers.are_busy
        return is_loading and (not features.HAS_RUNNING_STATE or core.is_running())

    return has_work


def decorate_is_ready(host_is_ready: HostMethod) -> HostMethod:
    @functools.wraps(host_is_ready)
    def is_ready(scheduler: Any, request: Any) -> bool:
        admission = request.lora_request and existing_admission(scheduler)
        if host_is_ready(scheduler, request):
            return not admission or admission.admits(request, scheduler.current_step)
        if admission:
            admission.pass_over(request)
        return False

    return is_ready


def decorate_free_request(host_free: HostMethod) -> HostMethod:
    @functools.wraps(host_free)
    def free_request(scheduler: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if request.lora_request and (admission := existing_admission(scheduler)):
            admission.leave(request)
        freed = host_free(scheduler, request, *arguments, **options)
        if isinstance(request.lora_request, VersionRequest):
            kv_transfer.note_adapter(freed, request.lora_request.lora_path)
        return freed

    return free_request
