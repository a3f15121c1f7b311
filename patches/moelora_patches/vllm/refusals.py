"""Carry the reason for refusing an adapter from the engine to whoever asked for it."""

import functools
from http import HTTPStatus
from typing import Any

import torch

from moelora_patches.patching import HostMethod

# Only text crosses from the engine's process, so the text marks a refusal.
_MARK = "moelora refuses the adapter "


def refusal_message(name: str, reason: str) -> str:
    return f"{_MARK}{name!r}: {reason}"


def decorate_load_route(host_load: HostMethod) -> HostMethod:
    """The host calls every failed load an internal error."""

    @functools.wraps(host_load)
    async def load_lora_adapter(*arguments: Any, **options: Any) -> Any:
        response = await host_load(*arguments, **options)
        error = getattr(response, "error", None)
        if error and _MARK in error.message:
            error.message = error.message[error.message.index(_MARK) :]
            error.type, error.code = "BadRequestError", HTTPStatus.BAD_REQUEST.value
        return response

    return load_lora_adapter


def decorate_process_outputs(host_process: HostMethod) -> HostMethod:
    """Offline, the host drops a failed request's error, and asserts if the request pools."""

    @functools.wraps(host_process)
    def process_outputs(processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        pooling_errors = {}
        for output in engine_core_outputs:
            if output.error and (state := processor.request_states.get(output.request_id)):
                output.stop_reason = output.error.message
                if state.detokenizer is None:
                    output.pooling_output = torch.empty(0)
                    pooling_errors[state.external_req_id] = output.error
        processed = host_process(processor, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if pooling_errors else ():
            if result.request_id in pooling_errors:
                result.error = pooling_errors[result.request_id]
        return processed

    return process_outputs
