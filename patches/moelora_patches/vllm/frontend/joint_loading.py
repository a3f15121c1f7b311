"""Load an adapter on all the engines behind one front end, or on none.

Each data-parallel engine reads for itself. So each first says what it read, and the adapter takes
effect only if all read the same.
"""

import asyncio
import copy
import functools
import inspect
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.frontend.request_groups import is_in_http_request, open_groups
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.refusals import DIFFERENT_SAVES, refusal_in, refusal_message

_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.05
_STILL_IN_USE = (
    "Requests still run on replaced or unloaded adapters, which leave no room for it. "
    "Load it again later, or raise --max-loras and MOELORA_POOL_GB."
)


@dataclass
class _Loads:
    """Of one client."""

    done: set[int] = field(default_factory=set)
    # By id: one at a time, so that the last wins.
    turns: dict[int, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    # Around what takes or frees slots, so that all engines do so in one order.
    slots: asyncio.Lock = field(default_factory=asyncio.Lock)


def _loads_of(client: Any) -> _Loads:
    return vars(client).setdefault("_moelora_loads", _Loads())


def has_several_engines(client: Any) -> bool:
    return len(client.core_engines) > 1


async def _ask(client: Any, method: str, *arguments: Any) -> list[Any]:
    """Raises the first error, but only once every engine has answered."""
    calls = (
        client._call_utility_async("moelora_call", method, arguments, engine=engine)
        for engine in client.core_engines
    )
    answers = await asyncio.gather(*calls, return_exceptions=True)
    if error := next((one for one in answers if isinstance(one, BaseException)), None):
        raise error
    return answers


async def _conclude(client: Any, label: str, key: int, name: str, is_agreed: bool) -> None:
    async def on(engine: Any) -> None:
        # These tasks start back to back, so each request is sent before all of them or after all.
        arguments = label, key, name, is_agreed, open_groups(client, key)
        await client._call_utility_async("moelora_call", "conclude", arguments, engine=engine)

    await asyncio.gather(*map(on, client.core_engines))


async def _has_room(client: Any, label: str, key: int, replace: bool) -> bool:
    """Once every engine has freed the old versions that none of them needs."""
    spent: set[str] = set()
    while True:
        answers = await _ask(client, "make_room", label, key, replace, sorted(spent))
        if not (spent := set.intersection(*(set(idle) for _, idle in answers))):
            return all(fits for fits, _ in answers)


async def _load(client: Any, key: int, name: str, path: str, replace: bool, payload: Any) -> None:
    label, loads = uuid.uuid4().hex, _loads_of(client)
    async with loads.turns[key]:
        try:
            digests = await _ask(client, "stage", label, key, name, path, replace, payload)
            if len(set(digests) - {None}) > 1:
                raise AdapterError(refusal_message(name, DIFFERENT_SAVES.message))
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                async with loads.slots:
                    if await _has_room(client, label, key, replace):
                        await _conclude(client, label, key, name, True)
                        return loads.done.add(key)
                await asyncio.sleep(_POLL_SECONDS)
            raise AdapterError(refusal_message(name, _STILL_IN_USE))
        except Exception:
            await _conclude(client, label, key, name, False)
            raise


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
        async with _loads_of(client).slots:
            _loads_of(client).done.discard(lora_id)
            return await host_remove(client, lora_id)

    return remove_lora_async


def decorate_mode(host_resolve: HostMethod) -> HostMethod:
    """The host refuses the routes that load and unload, and any CPU cache, for its own LoRA."""

    @functools.wraps(host_resolve)
    def resolve_dp_lora_mode(lora_config: Any, parallel_config: Any) -> Any:
        any_count = lora_config and SimpleNamespace(max_loras=1, max_cpu_loras=1)
        vars(envs)["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = False
        try:
            return host_resolve(any_count, parallel_config)
        finally:
            del envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING

    return resolve_dp_lora_mode


def without_static_manager(host_class: Any) -> Any:
    """Its base class passes each call on to the engines."""
    return lambda client, capacity: host_class.__base__(client)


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
