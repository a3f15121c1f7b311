"""What admission needs of a scheduler, for releases that lack it."""

import functools
import itertools
from typing import Any

from vllm.v1.core.sched.request_queue import create_request_queue
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.engine.admission import Admission
from moelora_patches.vllm.engine.engine_core import existing_admission

_QUEUES = ("skipped_waiting", "waiting")  # in the order in which the host serves them


def _may_be_shown(admission: Admission, request: Any, step: int) -> bool:
    if request.lora_request and request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
        admission.pass_over(request)
        return False
    return not request.lora_request or admission.admits(request, step)


def decorate_schedule(host_schedule: HostMethod) -> HostMethod:
    """The host asks nobody about a waiting request, so it is shown only admitted ones."""
    steps = itertools.count()

    @functools.wraps(host_schedule)
    def schedule(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        queues = {name: queue for name in _QUEUES if (queue := getattr(scheduler, name, None))}
        step, admission = next(steps), existing_admission(scheduler)
        if not (admission and queues):
            return host_schedule(scheduler, *arguments, **options)
        # No more are admitted than could run, since each claims room in the pool.
        room = scheduler.max_num_running_reqs - len(scheduler.running)
        held: dict[str, list[Any]] = {name: [] for name in queues}
        for name, queue in queues.items():
            setattr(scheduler, name, shown := create_request_queue(scheduler.policy))
            while queue and room > 0:
                if _may_be_shown(admission, request := queue.pop_request(), step):
                    shown.add_request(request)
                    room -= request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
                else:
                    held[name].append(request)
        try:
            return host_schedule(scheduler, *arguments, **options)
        finally:
            for name, queue in queues.items():
                for request in reversed([*getattr(scheduler, name), *held[name]]):
                    queue.prepend_request(request)
                setattr(scheduler, name, queue)

    return schedule


def decorate_update(host_update: HostMethod) -> HostMethod:
    """Ends the requests that admission has failed. The reason travels as their stop reason."""

    @functools.wraps(host_update)
    def update_from_output(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        by_client = host_update(scheduler, *arguments, **options)
        admission = existing_admission(scheduler)
        while admission and admission.failed:
            request, message = admission.failed.popitem()
            if not request.is_finished():
                scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
                by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                    EngineCoreOutput(
                        request.request_id,
                        [],
                        finish_reason=FinishReason.ERROR,
                        stop_reason=message,
                        events=request.take_events(),
                    )
                )
        return by_client

    return update_from_output


def decorate_hash_keys(host_keys: HostMethod) -> HostMethod:
    """The host keys the prefix cache on an adapter's name alone. Its path is our digest."""

    @functools.wraps(host_keys)
    def keys(request: Any) -> list[Any]:
        adapter = request.lora_request
        return [*host_keys(request), adapter.lora_path] if adapter else []

    return keys
