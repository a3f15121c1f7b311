"""An unload can overtake a request for that adapter, since SGLang counts a request a moment late.

If the request already runs, the unload waits for it. If not, the request fails alone.
"""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from moelora_patches.sglang.worker.manager import Manager
from moelora_patches.sglang.worker.reads import from_every_rank

_UNLOADED = "The adapter is not loaded: it was unloaded as this request arrived. Load it again."


def _running_adapters(scheduler: Any) -> set[str | None]:
    in_pipeline = *getattr(scheduler, "running_mbs", ()), *getattr(scheduler, "mbs", ())
    batches = filter(None, (scheduler.running_batch, scheduler.last_batch, *in_pipeline))
    requests = [scheduler.chunked_req, *(one for batch in batches for one in batch.reqs)]
    if scheduler.dllm_config is not None:
        requests += scheduler.dllm_manager.waiting_queue
    return {one.lora_id for one in requests if one is not None and not one.finished()}


def take_due(scheduler: Any, manager: Manager) -> list[Any]:
    """The held unloads that may go ahead, and aborts for the requests that have missed theirs."""
    due = []
    if manager.held_unloads:
        running = _running_adapters(scheduler)
        if manager.attn_dp_enabled:  # the ranks run different requests
            running = running.union(*from_every_rank(running))
        due = [one for one in manager.held_unloads if one.lora_id not in running]
        manager.held_unloads = [one for one in manager.held_unloads if one.lora_id in running]
    if manager.has_met_unloaded:
        manager.has_met_unloaded = False
        reason = FINISH_ABORT(_UNLOADED, HTTPStatus.BAD_REQUEST).to_json()
        due += [
            AbortReq(rid=one.rid, finished_reason=reason)
            for one in scheduler.waiting_queue
            if one.lora_id and one.lora_id not in manager.lora_refs
        ]
    return due
