"""One engine, in a process that the benchmark's swap level drives.

Its core is a process of its own, as in a server: only there does a load run beside decoding.
"""

import asyncio
import gc
import itertools
import os
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.v1.engine.async_llm import AsyncLLM

from moelora_patches.vllm.drivers.bench.swap_client import Client
from moelora_plugin import settings
from moelora_plugin.commands.bench.engine.cases import Request
from moelora_plugin.commands.bench.swap.plan import Decoding, Setup
from moelora_plugin.commands.bench.worker import serve

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 192, 256)
_UNLOAD_SECONDS = 0.5  # an adapter is unpinned in the background, which must not reach a timing


def _arguments(setup: Setup, model: Path) -> AsyncEngineArgs:
    is_on_gpu = settings.cpu_mode() is settings.CpuMode.OFF
    return AsyncEngineArgs(
        model=str(model),
        dtype="auto" if is_on_gpu else "float16",  # stock's interpreted kernels need it
        load_format="dummy",
        worker_extension_cls="moelora_patches.vllm.drivers.bench.extension.Extension",
        skip_tokenizer_init=True,
        disable_log_stats=True,
        max_model_len=setup.length,
        max_num_seqs=setup.requests,
        max_num_batched_tokens=min(8192, setup.requests * setup.length),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=setup.kv_cache_bytes,
        gpu_memory_utilization=0.01,  # only a check at start, given the line above
        compilation_config={
            "cudagraph_capture_sizes": [n for n in _GRAPH_SIZES if n <= 2 * setup.requests]
        },
        enable_lora=True,
        max_loras=setup.max_loras,
        max_lora_rank=setup.max_rank,
        max_cpu_loras=setup.cpu_adapters,
        # Or stock would pay for slots and launches on the routers, which no adapter touches.
        lora_target_modules=["experts", "qkv_proj", "o_proj"],
    )


class SwapEngine:
    async def start(self, setup: Setup, model: Path) -> None:
        self._setup, self._numbers = setup, itertools.count(1)
        self._adapters: list[LoRARequest] = []
        # vLLM would import itself once more, in a subprocess, only to inspect the model's class.
        registry._run_in_subprocess = lambda function: function()
        self._engine = AsyncLLM.from_engine_args(_arguments(setup, model))
        self._client = Client(self._engine)
        await self._engine.collective_rpc("finish_random_weights")
        if await self._engine.collective_rpc("has_moelora_layers") != [settings.is_selected()]:
            raise RuntimeError(
                "The plugin did not load. Name moelora in VLLM_PLUGINS, or unset it."
            )
        gc.freeze()  # as vLLM's server does: a full collection here would show as a gap

    async def _statistics(self) -> dict[str, Any]:
        return await self._engine.engine_core.call_utility_async("moelora_call", "statistics", ())

    async def _add(self, folder: Path) -> None:
        number = next(self._numbers)
        self._adapters.append(LoRARequest(f"adapter{number}", number, str(folder)))
        await self._engine.add_lora(self._adapters[-1])

    async def _keep_only(self, count: int) -> None:
        while len(self._adapters) > count:
            await self._engine.remove_lora(self._adapters.pop().lora_int_id)

    async def load(self, folders: list[Path], checked: int) -> list[float]:
        """Each as an adapter of its own. Returns how far the first `checked` move logprobs."""
        for folder in folders:
            await self._add(folder)
        if len(await self._engine.list_loras()) != len(self._adapters):
            raise RuntimeError("The engine dropped an adapter, and would read it while timed.")
        return await self._client.effects(self._adapters[:checked])

    async def decode_beside_load(
        self, decoding: Decoding, folder: Path | None
    ) -> tuple[float, float, float]:
        """The running requests use the first adapter."""
        times = await self._client.decode_beside(
            decoding, self._adapters[0], lambda: self._add(folder) if folder else asyncio.sleep(0)
        )
        if folder and settings.is_selected():
            resident = (await self._statistics())["resident_adapters"]
            if resident != len(self._adapters):
                raise RuntimeError(
                    "The adapter was not sent to the pool, so its copy was not timed."
                )
        await self._keep_only(1)
        await asyncio.sleep(_UNLOAD_SECONDS)
        return times

    async def fill_pool(self, folder: Path) -> tuple[int, int, int]:
        """Loads until one is evicted. Returns the adapters and bytes before that, and the size."""
        await self._keep_only(0)
        resident = used = 0
        for _ in range(self._setup.max_loras):
            await self._add(folder)
            await self._client.score(self._adapters[-1])  # what has served is in the pool
            now = await self._statistics()
            if now["resident_adapters"] <= resident:
                break
            resident, used = now["resident_adapters"], now["pool_used_bytes"][0]
        return resident, used, now["pool_bytes"][0]

    async def serve(self, requests: list[Request]) -> tuple[float, float]:
        return await self._client.serve(requests, self._adapters, self._setup.requests)

    async def evictions(self) -> int | None:
        return (await self._statistics())["evictions"] if settings.is_selected() else None

    async def reserved_bytes(self) -> int:
        if settings.is_selected():
            return (await self._statistics())["pool_bytes"][0]
        return (await self._engine.collective_rpc("stock_slot_bytes"))[0]


class _OnOneLoop:
    """`SwapEngine` with blocking methods. vLLM's tasks live on from one call to the next."""

    def __init__(self) -> None:
        self._engine, self._loop = SwapEngine(), asyncio.new_event_loop()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._engine, name)
        return lambda *arguments: self._loop.run_until_complete(method(*arguments))


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does
    serve(_OnOneLoop())
