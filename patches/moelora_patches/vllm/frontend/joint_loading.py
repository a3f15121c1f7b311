"""Load an adapter on all the engines behind one front end, or on none.

Each data-parallel engine reads for itself. So each first says what it read, and the adapter takes
effect only if all read the same.
"""

import asyncio
import copy
import functools
import inspect
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vllm.exceptions import VLLMValidationError

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.frontend.request_groups import is_in_http_request, open_groups
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.refusals import DIFFERENT_SAVES, refusal_in, refusal_message


@dataclass
class _Loads:
    """Of one client."""

    done: set[int] = field(default_factory=set)
    # By id: one at a time, so that the last wins.
    turns: dict[int, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))


def _loads_of(client: Any) -> _Loads:
    return vars(client).setdefault("_moelora_loads", _Loads())


def has_several_engines(client: Any) -> bool:
    return len(client.core_engines) > 1


async def _load(client: Any, key: int, name: str, path: str, replace: bool, payload: Any) -> None:
    label, engines = uuid.uuid4().hex, list(client.core_engines)

    async def stage(engine: Any) -> Any:
        arguments = label, key, name, path, replace, payload
        return await client._call_utility_async("moelora_call", "stage", arguments, engine=engine)

    async def conclude(engine: Any, is_agreed: bool) -> None:
        # These tasks start back to back, so each request is sent before all of them or after all.
        arguments = label, key, name, is_agreed, open_groups(client, key)
        await client._call_utility_async("moelora_call", "conclude", arguments, engine=engine)

    async with _loads_of(client).turns[key]:
        answers = await asyncio.gather(*map(stage, engines), return_exceptions=True)
        error = next((one for one in answers if isinstance(one, BaseException)), None)
        if not error and len(set(answers) - {None}) > 1:
            error = AdapterError(refusal_message(name, DIFFERENT_SAVES.message))
        await asyncio.gather(*(conclude(engine, not error) for engine in engines))
        if error:
            raise error
        _loads_of(client).done.add(key)


async def load(
    client: Any, key: int, name: str, path: str, replace: bool, payload: str | None = None
) -> None:
    """It runs to its end even if the caller hangs up, or the engines would keep what they read."""
    await asyncio.shield(_load(client, key, name, path, replace, payload))


def decorate_add_lora(host_add: HostMethod) -> HostMethod:
    @functools.wraps(host_add)
    async def add_lora_async(client: Any, lora_request: Any) -> bool:
        if not (client.vllm_config.lora_config and has_several_engines(client)):
            return await host_add(client, lora_request)
        key, name, path = lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path
        await load(client, key, name, path, lora_request.load_inplace)
        return True

    return add_lora_async


def decorate_remove_lora(host_remove: HostMethod) -> HostMethod:
    @functools.wraps(host_remove)
    async def remove_lora_async(client: Any, lora_id: int) -> bool:
        _loads_of(client).done.discard(lora_id)
        return await host_remove(client, lora_id)

    return remove_lora_async


def decorate_add_request(host_add: HostMethod) -> HostMethod:
    """A request that loads its adapter would load it only on the engine that it goes to."""
    signature = inspect.signature(host_add)

    @functools.wraps(host_add)
    async def add_request(engine: Any, *arguments: Any, **options: Any) -> Any:
        client = engine.engine_core
        if not (engine.vllm_config.lora_config and has_several_engines(client)):
            return await host_add(engine, *arguments, **options)
        call = signature.bind(engine, *arguments, **options)
        adapter = call.arguments.get("lora_request")
        is_loaded = adapter and adapter.lora_int_id in _loads_of(client).done
        # A server has loaded all that it names, and a request must not undo an unload.
        if adapter and not is_in_http_request() and (adapter.load_inplace or not is_loaded):
            try:
                await engine.add_lora(adapter)
            except Exception as error:
                if refusal := refusal_in(str(error)):
                    raise VLLMValidationError(refusal) from None
                raise
            call.arguments["lora_request"] = adapter = copy.copy(adapter)
            adapter.load_inplace = False
        return await host_add(*call.args, **call.kwargs)

    return add_request
