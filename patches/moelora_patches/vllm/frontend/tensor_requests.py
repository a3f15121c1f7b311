"""Serve a request that carries an adapter's tensors from those tensors, whatever its class.

They cannot cross to the engine's process in the request. So the front end loads them as
`load_adapter` does, and passes on a plain request.
"""

import asyncio
import functools
import inspect
import weakref
from typing import Any

from vllm.lora.request import LoRARequest

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.engine.requests import carried_adapter, carried_tensors, reloads
from moelora_patches.vllm.frontend import from_memory
from moelora_patches.vllm.frontend.request_groups import begin_new_groups
from moelora_plugin.scheduling.tensor_payload import NO_FILE, TensorPayload


def _load_arguments(request: Any) -> tuple[str, int, TensorPayload, str]:
    saved = carried_adapter(request)
    assert saved is not None
    payload = TensorPayload(saved.tensors, saved.fields)
    return request.lora_name, request.lora_int_id, payload, request.lora_path


def _request_in(call: inspect.BoundArguments) -> Any:
    """The caller may have built the engine's request already, with the LoRA request in it."""
    built = getattr(call.arguments["prompt"], "lora_request", None)
    return built or call.arguments.get("lora_request")


def _make_plain(call: inspect.BoundArguments, request: Any) -> None:
    path = request.lora_path or NO_FILE + request.lora_name
    call.arguments["lora_request"] = LoRARequest(request.lora_name, request.lora_int_id, path)
    if hasattr(prompt := call.arguments["prompt"], "lora_request"):
        prompt.lora_request = call.arguments["lora_request"]


class _Carried:
    """The adapters that came with one engine's prompts, the oldest first.

    Unsloth sends a new id at each step and removes none, so the oldest are removed for it.
    """

    def __init__(self, engine: Any) -> None:
        self._most = engine.vllm_config.lora_config.max_cpu_loras
        self.turn = asyncio.Lock()  # from a load until the request that needs it has been sent
        self._by_id: dict[int, tuple[int, weakref.ref[Any]]] = {}

    def has(self, request: Any) -> bool:
        """Whether these very tensors are loaded, as for the second prompt of a call."""
        tensors, known = carried_tensors(request), self._by_id.get(request.lora_int_id)
        if known is None or reloads(request) or known[0] != id(tensors):
            return False
        return known[1]() is next(iter(tensors.values()), None)

    def forget(self, lora_id: int) -> None:
        self._by_id.pop(lora_id, None)

    def make_room(self, lora_id: int) -> list[int]:
        """The ids to remove before `lora_id` is loaded. Their requests keep their weights."""
        others = [other for other in self._by_id if other != lora_id]
        return others[: max(0, len(others) + 1 - self._most)]

    def note(self, request: Any) -> None:
        tensors = carried_tensors(request)
        begin_new_groups(request.lora_int_id)
        self._by_id[request.lora_int_id] = id(tensors), weakref.ref(next(iter(tensors.values())))


def _carried(engine: Any) -> _Carried:
    if "_moelora_carried" not in vars(engine):
        engine._moelora_carried = _Carried(engine)
    return engine._moelora_carried


def _carries(engine: Any, request: Any) -> bool:
    return carried_tensors(request) is not None and engine.vllm_config.lora_config is not None


def _load(engine: Any, request: Any, is_asked_for: bool) -> None:
    # With no path, no plain request can name it, so it is needed only while requests carry it.
    carried, lasts = _carried(engine), is_asked_for and request.lora_path
    arguments = _load_arguments(request)
    for lora_id in () if lasts else carried.make_room(request.lora_int_id):
        engine.remove_lora(lora_id)
    from_memory.load(engine, *arguments)
    carried.forget(request.lora_int_id)
    if not lasts:
        carried.note(request)


async def _load_async(engine: Any, request: Any, is_asked_for: bool) -> None:
    carried, lasts = _carried(engine), is_asked_for and request.lora_path
    arguments = _load_arguments(request)
    for lora_id in () if lasts else carried.make_room(request.lora_int_id):
        await engine.remove_lora(lora_id)
    await from_memory.load_async(engine, *arguments)
    carried.forget(request.lora_int_id)
    if not lasts:
        carried.note(request)


def decorate_add_lora(host_add: HostMethod) -> HostMethod:
    @functools.wraps(host_add)
    def add_lora(engine: Any, lora_request: Any) -> bool:
        if not _carries(engine, lora_request):
            return host_add(engine, lora_request)
        _load(engine, lora_request, is_asked_for=True)
        return True

    return add_lora


def decorate_add_lora_async(host_add: HostMethod) -> HostMethod:
    @functools.wraps(host_add)
    async def add_lora(engine: Any, lora_request: Any) -> bool:
        if not _carries(engine, lora_request):
            return await host_add(engine, lora_request)
        await _load_async(engine, lora_request, is_asked_for=True)
        return True

    return add_lora


def decorate_remove_lora(host_remove: HostMethod) -> HostMethod:
    """Of either kind of engine: for an `AsyncLLM` it returns the host's coroutine."""

    @functools.wraps(host_remove)
    def remove_lora(engine: Any, lora_id: int) -> Any:
        if engine.vllm_config.lora_config:
            _carried(engine).forget(lora_id)
        return host_remove(engine, lora_id)

    return remove_lora


def decorate_add_request(host_add: HostMethod) -> HostMethod:
    signature = inspect.signature(host_add)

    @functools.wraps(host_add)
    def add_request(engine: Any, *arguments: Any, **options: Any) -> Any:
        call = signature.bind(engine, *arguments, **options)
        if _carries(engine, request := _request_in(call)):
            if not _carried(engine).has(request):
                _load(engine, request, is_asked_for=False)
            _make_plain(call, request)
        return host_add(*call.args, **call.kwargs)

    return add_request


def decorate_add_request_async(host_add: HostMethod) -> HostMethod:
    signature = inspect.signature(host_add)

    @functools.wraps(host_add)
    async def add_request(engine: Any, *arguments: Any, **options: Any) -> Any:
        call = signature.bind(engine, *arguments, **options)
        if not _carries(engine, request := _request_in(call)):
            return await host_add(engine, *arguments, **options)
        async with _carried(engine).turn:
            if not _carried(engine).has(request):
                await _load_async(engine, request, is_asked_for=False)
            _make_plain(call, request)
            return await host_add(*call.args, **call.kwargs)

    return add_request
