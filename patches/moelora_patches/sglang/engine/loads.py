"""The scheduler reads an adapter's files on another thread, and goes on decoding meanwhile.

A load's request is held back until every rank has read. The host then handles it as usual.
"""

import functools
import time
from typing import Any

from sglang.srt.managers import io_struct

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.engine import unloads
from moelora_patches.sglang.worker.manager import Manager

_MAY_CHANGE_WEIGHTS = ("UpdateWeight", "EndWeightUpdate", "PluginWeightUpdate", "ResumeMemory")
_POLL_SECONDS = 0.001


def _has_weights(request: Any) -> bool:
    return not request.tags or "weights" in request.tags


def decorate_inputs(host_process: HostMethod) -> HostMethod:
    @functools.wraps(host_process)
    def process_input_requests(scheduler: Any, requests: list[Any]) -> Any:
        manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
        if not isinstance(manager, Manager) or not (requests or manager.has_work):
            return host_process(scheduler, requests)
        reads, others = manager.reads, []
        for request in requests:
            if isinstance(request, io_struct.LoadLoRAAdapterReqInput):
                reads.start(request)
                continue
            if isinstance(request, io_struct.UnloadLoRAAdapterReqInput):
                manager.held_unloads.append(request)
                continue
            if isinstance(request, io_struct.ReleaseMemoryOccupationReqInput):
                while reads.held:  # a read may look at the base weights
                    others += reads.take_finished(is_decoding=False)
                    time.sleep(_POLL_SECONDS)
            others.append(request)
        others += reads.take_finished(is_decoding=not scheduler.running_batch.is_empty())
        others += unloads.take_due(scheduler, manager)
        return _process(host_process, scheduler, manager, others)

    return process_input_requests


def _process(host_process: HostMethod, scheduler: Any, manager: Manager, requests: Any) -> Any:
    for request in requests:
        if isinstance(request, io_struct.ReleaseMemoryOccupationReqInput) and _has_weights(request):
            manager.note_sleep(True)
    answer = host_process(scheduler, requests)
    for request in requests:
        if isinstance(request, io_struct.ResumeMemoryOccupationReqInput) and _has_weights(request):
            manager.note_sleep(False)
        if type(request).__name__.startswith(_MAY_CHANGE_WEIGHTS):
            manager.note_new_base_weights()
    return answer
