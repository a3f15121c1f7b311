"""The client's side of `moelora_plugin.load_adapter`."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from moelora_patches.vllm.frontend import joint_loading
from moelora_patches.vllm.frontend.routes import ask_every_engine
from moelora_patches.vllm.versions import features
from moelora_plugin.adapters.shards.staging import has_room
from moelora_plugin.errors import AdapterError, SetupError
from moelora_plugin.scheduling import cuda_ipc
from moelora_plugin.scheduling.refusals import refusal_in
from moelora_plugin.scheduling.tensor_payload import NO_FILE, TensorPayload

_Call = tuple[str, tuple[Any, ...]]


class _Transfer:
    def __init__(
        self, engine: Any, name: str, lora_int_id: int, payload: TensorPayload, path: str
    ) -> None:
        if not hasattr(engine, "engine_core"):
            raise SetupError(f"A {type(engine).__name__} is no engine. Pass an LLM or an AsyncLLM.")
        if engine.vllm_config.lora_config is None:
            raise SetupError("This engine has no LoRA. Start it with enable_lora=True.")
        if not (isinstance(name, str) and name and type(lora_int_id) is int and lora_int_id > 0):
            raise AdapterError(
                f"An adapter needs a name and a positive integer id, not {name!r} and "
                f"{lora_int_id!r}. Give them in that order."
            )
        self.request = LoRARequest(name, lora_int_id, path or NO_FILE + name)
        self._payload, self._label = payload, uuid.uuid4().hex
        parallel = engine.vllm_config.parallel_config
        self._has_one_worker = parallel.world_size == parallel.data_parallel_size == 1
        self._is_in_process = hasattr(engine.engine_core, "engine_core")
        self.answer: Any = None  # to the last call

    def deliveries(self) -> Iterator[_Call]:
        if not (yield from self._on_the_gpu()):
            for piece in self._payload.pieces():
                yield "deliver", (self._label, self._payload.size, piece)

    def _on_the_gpu(self) -> Generator[_Call, None, bool]:
        """Whether the worker has the payload."""
        gpu, size = self._payload.device, self._payload.size
        if not (gpu and gpu.type == "cuda" and self._has_one_worker and has_room(gpu, size)):
            return False
        yield "process_on", (cuda_ipc.gpu_id(gpu),)
        if not (process := self.answer):
            return False
        stream = self._payload.whole()
        torch.cuda.current_stream(gpu).synchronize()  # the worker reads it on another
        if self._is_in_process and process == os.getpid():
            yield "deliver_whole", (self._label, stream)
            return True
        try:
            handle = cuda_ipc.share(stream)
        except RuntimeError:  # some allocators and containers have no CUDA IPC
            return False
        yield "deliver_whole", (self._label, handle)
        if not self.answer:
            cuda_ipc.release(handle)
        return self.answer

    def cancellation(self) -> _Call:
        return "deliver", (self._label, 0, None)

    def loading(self) -> tuple[int, str, str, str]:
        request = self.request
        return request.lora_int_id, request.lora_name, request.lora_path, self._label


@contextlib.contextmanager
def _with_our_errors() -> Iterator[None]:
    """Only the text of an exception crosses from the engine's process."""
    try:
        yield
    except Exception as error:
        if refusal := refusal_in(str(error)):
            raise AdapterError(refusal) from None
        if "no attribute 'moelora_call'" in str(error):
            raise SetupError(
                "moelora does not serve this engine. Start it with MOELORA=1."
            ) from None
        raise


def _caller(client: Any) -> Callable[..., Any]:
    if hasattr(client, "call_utility"):
        return partial(client.call_utility, "moelora_call")
    if hasattr(client, "call_utility_async"):
        raise SetupError("This engine is asynchronous. Await load_adapter_async instead.")
    return client.engine_core.moelora_call


def load(
    engine: Any, name: str, lora_int_id: int, payload: TensorPayload, path: str = ""
) -> LoRARequest:
    engine = getattr(engine, "llm_engine", engine)
    transfer = _Transfer(engine, name, lora_int_id, payload, path)
    with _with_our_errors():
        call = _caller(engine.engine_core)
        try:
            for delivery in transfer.deliveries():
                transfer.answer = call(*delivery)
        except BaseException:
            with contextlib.suppress(Exception):
                call(*transfer.cancellation())
            raise
        call("load_delivered", transfer.loading())
    if features.LISTS_OFFLINE_ADAPTERS:
        engine._lora_adapters[lora_int_id] = name, transfer.request.lora_path
    return transfer.request


async def load_async(
    engine: Any, name: str, lora_int_id: int, payload: TensorPayload, path: str = ""
) -> LoRARequest:
    transfer = _Transfer(getattr(engine, "llm_engine", engine), name, lora_int_id, payload, path)
    if not hasattr(getattr(engine, "engine_core", None), "call_utility_async"):
        raise SetupError("This engine is not asynchronous. Call load_adapter instead.")
    call = partial(ask_every_engine, engine.engine_core)
    with _with_our_errors():
        try:
            for delivery in transfer.deliveries():
                transfer.answer, *_ = await asyncio.shield(call(*delivery))
        except BaseException:
            with contextlib.suppress(Exception):
                await asyncio.shield(call(*transfer.cancellation()))
            raise
        if joint_loading.has_several_engines(engine.engine_core):
            key, name, path, label = transfer.loading()
            await joint_loading.load(engine.engine_core, key, name, path, True, label)
        else:
            await asyncio.shield(call("load_delivered", transfer.loading()))
    return transfer.request
