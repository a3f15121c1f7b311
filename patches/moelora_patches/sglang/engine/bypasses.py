"""A request fails alone if SGLang has computed a layer of its adapter without LoRA."""

import functools
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_parallel

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.worker.manager import Manager
from moelora_plugin.scheduling.refusals import refusal_message


def decorate_capture(host_capture: HostMethod) -> HostMethod:
    @functools.wraps(host_capture)
    def init_cuda_graphs(runner: Any, *arguments: Any, **options: Any) -> None:
        host_capture(runner, *arguments, **options)
        if isinstance(runner.lora_manager, Manager):
            runner.lora_manager.check_model(runner)

    return init_cuda_graphs


def decorate_run(host_run: HostMethod) -> HostMethod:
    @functools.wraps(host_run)
    def run_batch(scheduler: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        result = host_run(scheduler, batch, *arguments, **options)
        manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
        if isinstance(manager, Manager) and manager.checks.has_faults:
            # Later requests too, since the radix cache may hold what that step computed.
            for request in batch.reqs:
                if cause := manager.fault_of(request.lora_id):
                    message = refusal_message(manager.lora_refs[request.lora_id].lora_name, cause)
                    if get_parallel().pp_size > 1:  # the other stages would go on with it
                        raise RuntimeError(message)
                    request.to_finish = FINISH_ABORT(message, HTTPStatus.BAD_REQUEST)
        return result

    return run_batch
