"""The scheduler asks the manager whether a waiting request's adapter fits beside the batch's."""

import functools
from typing import Any

from moelora_patches.patching import HostMethod


def decorate_overlap_loader(_: HostMethod) -> HostMethod:
    """The host's loader would copy on a stream of its own, and ours go on that of the steps."""

    def init_lora_overlap_loader(scheduler: Any) -> None:
        scheduler.enable_lora_overlap_loading = False

    return init_lora_overlap_loader


def decorate_turn(host_ask: HostMethod) -> HostMethod:
    @functools.wraps(host_ask)
    def can_schedule_lora_req(scheduler: Any, req: Any, running_loras: Any) -> bool:
        fits = host_ask(scheduler, req, running_loras)
        scheduler.tp_worker.model_runner.lora_manager.note_turn(req, fits)
        return fits

    return can_schedule_lora_req
