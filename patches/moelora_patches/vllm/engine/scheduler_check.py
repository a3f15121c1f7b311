"""At start: a custom scheduler must hold a request back until admission admits it.

Its source cannot show that, since it may call vLLM's `schedule`, copy it, or do neither. So it is
given a request that is never admitted.
"""

import functools
import inspect
import time
from typing import Any

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from moelora_patches.patching import HostMethod
from moelora_plugin.errors import SetupError

_GATED_METHODS = ("schedule", "_handle_blocked_waiting_request", "_free_request")
_PATIENCE_SECONDS = 2.0  # for a scheduler that lets requests gather
_REQUEST_ID = "moelora-scheduler-check"


def _refusal(kind: type, fault: str) -> SetupError:
    return SetupError(
        f"moelora does not serve with the scheduler {kind.__name__}: {fault}. Drop "
        "--scheduler-cls, or use a subclass of vLLM's Scheduler whose methods call those that "
        "they override. Or set MOELORA=0 to use vLLM's own LoRA."
    )


class _ClosedAdmission:
    was_asked = was_left = False

    def admits(self, request: Any, step: int) -> bool:
        self.was_asked = True
        return False

    def leave(self, request: Any) -> None:
        self.was_left = True


def _trial_request() -> Any:
    takes_eos = "eos_token_id" in inspect.signature(Request).parameters
    return Request(
        request_id=_REQUEST_ID,
        prompt_token_ids=[0],
        sampling_params=SamplingParams(max_tokens=1),
        pooling_params=None,
        lora_request=LoRARequest(_REQUEST_ID, 1, _REQUEST_ID),
        **({"eos_token_id": None} if takes_eos else {}),
    )


def _fault(scheduler: Any, admission: _ClosedAdmission) -> str | None:
    scheduler.add_request(_trial_request())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        if _REQUEST_ID in scheduler.schedule().num_scheduled_tokens:
            return "it schedules a request before its adapter is loaded"
        if admission.was_asked:
            break
        if time.monotonic() > deadline:
            return "it never asks whether a waiting request is ready"
        time.sleep(0.01)
    scheduler.finish_requests(_REQUEST_ID, RequestStatus.FINISHED_ABORTED)
    return None if admission.was_left else "it does not free a request as vLLM does"


def _try_out(scheduler: Any) -> None:
    """Connectors and clients hear nothing of the trial."""
    hidden = ("connector", "ec_connector", "finished_req_ids_dict")
    own = {name: vars(scheduler)[name] for name in hidden if name in vars(scheduler)}
    vars(scheduler).update(dict.fromkeys(own), _moelora_admission=(admission := _ClosedAdmission()))
    try:
        fault = _fault(scheduler, admission)
    except Exception as error:
        raise _refusal(type(scheduler), f"it failed on a trial request ({error!r})") from error
    if fault:
        raise _refusal(type(scheduler), fault)
    vars(scheduler).update(own, _moelora_admission=None)
    scheduler.finished_req_ids.discard(_REQUEST_ID)


def _overrides_gated_methods(kind: type) -> bool:
    customs = [one for one in kind.__mro__ if not one.__module__.startswith("vllm.")]
    return any(name in vars(one) for one in customs for name in _GATED_METHODS)


def decorate_scheduler_class(host_choose: HostMethod) -> HostMethod:
    """The engine's constructor may have begun before the plugin loaded, and cannot be patched."""

    @functools.wraps(host_choose)
    def get_scheduler_cls(config: Any) -> Any:
        kind: Any = host_choose(config)
        is_subclass = issubclass(kind, Scheduler)
        if is_subclass and not _overrides_gated_methods(kind):
            return kind

        def construct(scheduler: Any, *arguments: Any, **options: Any) -> None:
            has_lora = options["vllm_config"].lora_config is not None
            if has_lora and not is_subclass:
                raise _refusal(kind, "it is no subclass of vLLM's, where moelora admits requests")
            kind.__init__(scheduler, *arguments, **options)
            if has_lora:
                _try_out(scheduler)

        return type(kind.__name__, (kind,), {"__init__": construct, "__module__": kind.__module__})

    return get_scheduler_cls
