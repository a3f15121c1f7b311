"""Mark the engine's requests that make up one of the user's, so that they run on one version.

The front end splits a request into its prompts, samples and beams, and an adapter may be replaced
between any two. Each part carries its group's label, and the engines are told when it is complete.
"""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.engine.requests import in_group, new_label, reloads
from moelora_patches.vllm.frontend.routes import ask_every_engine

_open_calls: set["_Call"] = set()
_closings: set[asyncio.Task[None]] = set()  # the loop keeps no reference to a task


async def _close_async(client: Any, labels: list[str]) -> None:
    with contextlib.suppress(Exception):  # a dead engine keeps nothing, and the host reports it
        await ask_every_engine(client, "close_groups", (labels,))


def _close(client: Any, labels: list[str]) -> None:
    """With no wait for the answer, which a busy engine gives only after its step."""
    if hasattr(client, "call_utility_async"):
        _closings.add(task := asyncio.create_task(_close_async(client, labels)))
        task.add_done_callback(_closings.discard)
    elif hasattr(client, "call_utility"):
        client.utility_results[call_id := uuid.uuid4().int >> 64] = Future()
        message = 0, call_id, "moelora_call", ("close_groups", (labels,))
        client._send_input(EngineCoreRequestType.UTILITY, message)
    else:
        client.engine_core.moelora_call("close_groups", [labels])


class _Call:
    """An HTTP request, or a call of an engine's method. It has a group for each adapter."""

    def __init__(self, is_http: bool = False, has_one_prompt: bool = False) -> None:
        self.is_http, self.has_one_prompt = is_http, has_one_prompt
        self.may_outlive_response = False
        self.client: Any = None
        self.labels: dict[tuple[Any, ...], str] = {}
        self.holders: set[object] = set()

    def label_for(self, adapter: Any) -> str:
        # A server knows an adapter by its id alone, also when a new version has another path.
        rest = () if self.is_http else (adapter.lora_name, adapter.lora_path, reloads(adapter))
        if (key := (adapter.lora_int_id, *rest)) not in self.labels:
            self.labels[key] = new_label(self.is_http)
            _open_calls.add(self)
        return self.labels[key]

    def release(self, holder: object) -> None:
        self.holders.discard(holder)
        if self.labels and not self.holders:
            labels, self.labels = list(self.labels.values()), {}
            _open_calls.discard(self)
            with contextlib.suppress(Exception):  # as above
                _close(self.client, labels)


_current: ContextVar[_Call | None] = ContextVar("moelora_call", default=None)


def open_groups(client: Any, lora_int_id: int) -> list[str]:
    calls = [call for call in list(_open_calls) if call.client is client]
    return [label for one in calls for key, label in one.labels.items() if key[0] == lora_int_id]


def begin_new_groups(lora_int_id: int) -> None:
    """The open call's next prompts bring other weights for this id than its earlier ones."""
    if call := _open_call():
        for key in [key for key in call.labels if key[0] == lora_int_id]:
            call.labels[*key, object()] = call.labels.pop(key)  # still closed with the call


@contextlib.contextmanager
def _holding(call: _Call) -> Iterator[_Call]:
    token, holder = _current.set(call), object()
    call.holders.add(holder)
    try:
        yield call
    finally:
        _current.reset(token)
        call.release(holder)


def _open_call() -> _Call | None:
    """A task inherits the call that started it, and may last far longer."""
    call = _current.get()
    return call if call and call.holders else None


def is_in_http_request() -> bool:
    call = _open_call()
    return call is not None and call.is_http


class _OneCallPerRequest:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with _holding(_Call(is_http=True)) as call:
            call.may_outlive_response = scope["path"].rstrip("/").endswith("/responses")
            await self._app(scope, receive, send)


def decorate_attach_router(host_attach: HostMethod) -> HostMethod:
    @functools.wraps(host_attach)
    def attach_router(app: Any) -> None:
        host_attach(app)
        app.add_middleware(_OneCallPerRequest)

    return attach_router


def decorate_offline_call(host_method: HostMethod) -> HostMethod:
    """Of an `LLM`, with a list of prompts."""

    @functools.wraps(host_method)
    def call(*arguments: Any, **options: Any) -> Any:
        with _holding(_open_call() or _Call()):
            return host_method(*arguments, **options)

    return call


def decorate_add_request(host_add: HostMethod) -> HostMethod:
    @functools.wraps(host_add)
    def add_request(engine: Any, *arguments: Any, **options: Any) -> Any:
        with _holding(_open_call() or _Call(has_one_prompt=True)) as call:
            call.client = engine.engine_core
            return host_add(engine, *arguments, **options)

    return add_request


def decorate_add_request_async(host_add: HostMethod) -> HostMethod:
    @functools.wraps(host_add)
    async def add_request(engine: Any, *arguments: Any, **options: Any) -> Any:
        call, task = _current.get(), asyncio.current_task()
        # A response in the background takes its turns after the HTTP request has ended.
        if call and call.may_outlive_response and task and task not in call.holders:
            call.holders.add(task)
            task.add_done_callback(call.release)
        with _holding(_open_call() or _Call(has_one_prompt=True)) as call:
            call.client = engine.engine_core
            return await host_add(engine, *arguments, **options)

    return add_request


def decorate_note_request(host_note: HostMethod) -> HostMethod:
    """The last that sees each part before it is sent. Outputs keep the user's own LoRA request."""

    @functools.wraps(host_note)
    def add_request(
        processor: Any, request: Any, prompt: Any, parent_req: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        host_note(processor, request, prompt, parent_req, *args, **kwargs)
        call, adapter = _open_call(), request.lora_request
        if adapter and call and (parent_req or not call.has_one_prompt):
            request.lora_request = in_group(adapter, call.label_for(adapter))

    return add_request
