"""Between the engine and whoever asks for an adapter: refusals, unloading and warnings."""

import asyncio
import functools
import logging
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import torch
from vllm.entrypoints.openai.models import serving
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import FinishReason

from moelora_patches.patching import HostMethod
from moelora_patches.quiet import WithoutWarning
from moelora_plugin.scheduling.refusals import refusal_in


async def ask_every_engine(client: Any, method: str, arguments: tuple[Any, ...]) -> list[Any]:
    return await asyncio.gather(
        *(
            client._call_utility_async("moelora_call", method, arguments, engine=engine)
            for engine in client.core_engines
        )
    )


def _bad_request(refusal: str) -> Any:
    return serving.create_error_response(
        message=refusal, err_type="BadRequestError", status_code=HTTPStatus.BAD_REQUEST
    )


def decorate_load_route(host_load: HostMethod) -> HostMethod:
    """The host calls every failed load an internal error."""

    @functools.wraps(host_load)
    async def load_lora_adapter(models: Any, request: Any, *args: Any, **options: Any) -> Any:
        try:
            response = await host_load(models, request, *args, **options)
        except Exception as error:
            if refusal := refusal_in(str(error)):
                return _bad_request(refusal)
            raise
        if isinstance(response, str):
            # Before 0.33 the host leaves it set, and each request would read the files again.
            models.lora_requests[request.lora_name].load_inplace = False
        elif (refusal := refusal_in(response.error.message)) and response.error.code != 404:
            return _bad_request(refusal)
        return response

    return load_lora_adapter


def decorate_unload_route(host_unload: HostMethod) -> HostMethod:
    """The host forgets the name, and leaves the weights in the engine."""

    @functools.wraps(host_unload)
    async def unload_lora_adapter(models: Any, request: Any) -> Any:
        adapter = models.lora_requests.get(request.lora_name)
        response = await host_unload(models, request)
        if adapter and isinstance(response, str):
            try:
                await models.engine_client.remove_lora(adapter.lora_int_id)
            except Exception as error:
                if not (refusal := refusal_in(str(error))):
                    raise
                models.lora_requests[request.lora_name] = adapter
                return _bad_request(refusal)
        return response

    return unload_lora_adapter


def without_stale_cache_warning(logger: logging.Logger) -> WithoutWarning:
    """The host warns that a reload reuses old prefix-cache blocks, which is untrue here."""
    return WithoutWarning(logger, "Reloaded LoRA adapter")


def decorate_offline_add(host_add_lora: HostMethod) -> HostMethod:
    """The host notes the new path first, and would reject the old one after a failed reload."""

    @functools.wraps(host_add_lora)
    def add_lora(engine: Any, lora_request: Any) -> bool:
        known, key = engine._lora_adapters, lora_request.lora_int_id
        before = known.get(key)
        try:
            return host_add_lora(engine, lora_request)
        except Exception:
            if before:
                known[key] = before
            else:
                known.pop(key, None)
            raise

    return add_lora


def _pass_error_on(output: Any, state: Any) -> Any:
    if error := getattr(output, "error", None):
        output.stop_reason = error.message
        return error
    if not isinstance(message := output.stop_reason, str):
        return None
    # Before 0.33 an output has no error, and admission sends its message as the stop reason.
    if state.queue is not None:
        state.queue.put((VLLMValidationError if refusal_in(message) else RuntimeError)(message))
    return SimpleNamespace(message=message)


def decorate_process_outputs(host_process: HostMethod) -> HostMethod:
    """Offline, the host drops a failed request's error, and asserts if the request pools."""

    @functools.wraps(host_process)
    def process_outputs(processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        pooling_errors = {}
        for output in engine_core_outputs:
            if output.finish_reason != FinishReason.ERROR:
                continue
            state = processor.request_states.get(output.request_id)
            if state and (error := _pass_error_on(output, state)) and state.detokenizer is None:
                output.pooling_output = torch.empty(0)
                pooling_errors[state.external_req_id] = error
        processed = host_process(processor, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if pooling_errors else ():
            if result.request_id in pooling_errors:
                result.error = pooling_errors[result.request_id]
        return processed

    return process_outputs
