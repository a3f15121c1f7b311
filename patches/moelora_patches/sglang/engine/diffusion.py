"""The scheduler of diffusion models, which takes requests without a look at their adapters."""

import functools
from typing import Any

from moelora_patches.patching import HostMethod


def decorate_admission(host_fetch: HostMethod) -> HostMethod:
    """It takes as many from the front of its queue as a limit allows, so that limit is lowered."""

    @functools.wraps(host_fetch)
    def fetch_waiting_requests(scheduler: Any) -> None:
        config, manager = scheduler.dllm_config, scheduler.tp_worker.model_runner.lora_manager
        if manager is None:
            return host_fetch(scheduler)
        limit, taken = config.max_running_requests, list(scheduler.dllm_manager.waiting_queue)
        adapters, count = {request.lora_id for request in taken}, len(taken)
        for request in scheduler.waiting_queue[: max(0, limit - count)]:
            adapters.add(request.lora_id)
            manager.note_turn(request, fits := manager.validate_lora_batch(adapters))
            if not fits:
                break
            count += 1
        config.max_running_requests = count
        try:
            return host_fetch(scheduler)
        finally:
            config.max_running_requests = limit

    return fetch_waiting_requests
