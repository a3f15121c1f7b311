"""The scheduler reads an adapter on another thread, and goes on decoding meanwhile.

A load's request is held back until every rank has read. The host then handles it as usual.
"""

import functools
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

from sglang.srt.managers import io_struct
from sglang.srt.managers.tp_worker import BaseTpWorker
from sglang.srt.runtime_context import get_parallel

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.engine import pipeline, unloads
from moelora_patches.sglang.worker.manager import Manager

_UPDATES = ("UpdateWeightFrom", "UpdateWeightsFrom", "EndWeightUpdate", "PluginWeightUpdate")
_POLL_SECONDS = 0.001


def _has_weights(request: Any) -> bool:
    return not request.tags or "weights" in request.tags


def _unpack(worker: Any, request: Any) -> tuple[Any, ...]:
    """The host's own method unpacks and checks the tensors, and hands them to its runner."""
    runner = SimpleNamespace(load_lora_adapter_from_tensors=lambda ref, *unpacked: unpacked)
    stand_in = SimpleNamespace(
        deserialize_own_rank=worker.deserialize_own_rank, model_runner=runner
    )
    return BaseTpWorker.load_lora_adapter_from_tensors.__wrapped__(stand_in, request)


def decorate_tensor_load(host_load: HostMethod) -> HostMethod:
    @functools.wraps(host_load)
    def load_lora_adapter_from_tensors(worker: Any, request: Any) -> Any:
        manager = worker.model_runner.lora_manager
        if isinstance(manager, Manager) and manager.reads.has_result(ref := request.to_ref()):
            return manager.load_lora_adapter(ref)
        return host_load(worker, request)

    return load_lora_adapter_from_tensors


def decorate_inputs(host_process: HostMethod) -> HostMethod:
    @functools.wraps(host_process)
    def process_input_requests(scheduler: Any, requests: list[Any]) -> Any:
        manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
        if not isinstance(manager, Manager) or not (requests or manager.has_work):
            return host_process(scheduler, requests)
        reads, others, read, settled = manager.reads, [], [], []
        for request in requests:
            if isinstance(request, io_struct.LoadLoRAAdapterReqInput):
                reads.start(request, partial(manager.reader.read_file, request.to_ref()))
                continue
            if isinstance(request, io_struct.LoadLoRAAdapterFromTensorsReqInput):
                unpack = partial(_unpack, scheduler.tp_worker, request)
                reads.start(request, partial(manager.reader.read_tensors, unpack))
                continue
            if isinstance(request, pipeline.Settled):
                settled.append(request)
                continue
            if isinstance(request, io_struct.UnloadLoRAAdapterReqInput):
                manager.held_unloads.append(request)
                continue
            if isinstance(request, io_struct.ReleaseMemoryOccupationReqInput):
                while reads.held:  # a read may look at the base weights
                    read += reads.take_finished(is_decoding=False)
                    time.sleep(_POLL_SECONDS)
            others.append(request)
        read += reads.take_finished(is_decoding=not scheduler.running_batch.is_empty())
        is_pipeline = get_parallel().pp_size > 1
        others += pipeline.take_settled(manager, read, settled) if is_pipeline else read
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
        is_update = type(request).__name__.startswith(_UPDATES)
        if is_update or isinstance(request, io_struct.ResumeMemoryOccupationReqInput):
            manager.note_new_base_weights(is_update)
    return answer
