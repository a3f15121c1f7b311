"""Requests to an asynchronous engine, and the times at which their tokens arrive."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from moelora_plugin.commands.bench.engine.cases import Request
from moelora_plugin.commands.bench.presets import TOKEN_IDS
from moelora_plugin.commands.bench.swap.gaps import longest_gap
from moelora_plugin.commands.bench.swap.plan import SCORED_TOKENS, Decoding


def random_prompts(count: int, length: int, seed: int) -> list[dict[str, list[int]]]:
    pick = random.Random(seed)
    return [{"prompt_token_ids": pick.choices(range(TOKEN_IDS), k=length)} for _ in range(count)]


def logprob_distance(*outputs: Any) -> float:
    """The mean, over a prompt that two requests have scored."""
    base, adapted = (
        torch.tensor([next(iter(at.values())).logprob for at in output.prompt_logprobs[1:]])
        for output in outputs
    )
    return float((adapted - base).abs().mean())


class Client:
    def __init__(self, engine: Any) -> None:
        self._engine, self._names = engine, map(str, itertools.count())

    async def _outputs(
        self, prompt: dict[str, list[int]], adapter: LoRARequest | None, **sampling: Any
    ) -> AsyncIterator[Any]:
        """Raises if the request is cut short, which would pass for speed."""
        parameters = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        name = next(self._names)
        async for output in self._engine.generate(prompt, parameters, name, lora_request=adapter):
            answer = output.outputs[0]
            if answer.finish_reason not in (None, "length"):
                raise RuntimeError(f"A request ended early: {answer}")
            yield output

    async def _arrivals(
        self, prompt: dict[str, list[int]], adapter: LoRARequest, new_tokens: int
    ) -> AsyncIterator[float]:
        kind = RequestOutputKind.DELTA
        async for output in self._outputs(prompt, adapter, max_tokens=new_tokens, output_kind=kind):
            now = time.perf_counter()
            for _ in output.outputs[0].token_ids:
                yield now

    async def score(self, adapter: LoRARequest | None) -> Any:
        (prompt,) = random_prompts(1, SCORED_TOKENS, 0)
        outputs = self._outputs(prompt, adapter, max_tokens=1, prompt_logprobs=0)
        return [output async for output in outputs][-1]

    async def effects(self, adapters: list[LoRARequest]) -> list[float]:
        base = await self.score(None)
        return [round(logprob_distance(base, await self.score(one)), 4) for one in adapters]

    async def serve(
        self, requests: list[Request], adapters: list[LoRARequest], clients: int
    ) -> tuple[float, float]:
        """New tokens in a second, and the longest wait for a first token, in seconds."""
        unsent, counts, waits = iter(requests), [], []

        async def client() -> None:
            for one in unsent:
                sent, prompt = time.perf_counter(), {"prompt_token_ids": one.prompt}
                stream = self._arrivals(prompt, adapters[one.adapter], one.new_tokens)
                times = [at async for at in stream]
                counts.append(len(times))
                waits.append(times[0] - sent)

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return round(sum(counts) / (time.perf_counter() - start), 3), round(max(waits), 3)

    async def decode_beside(
        self, decoding: Decoding, adapter: LoRARequest, action: Callable[[], Awaitable[object]]
    ) -> tuple[float, float, float]:
        """Milliseconds: the longest gap during `action`, the longest before, and its own time."""
        prompts = random_prompts(decoding.requests, decoding.prompt, 0)
        arrivals: list[list[float]] = [[] for _ in prompts]
        arrived = asyncio.Event()

        async def record(prompt: dict[str, list[int]], times: list[float]) -> None:
            async for at in self._arrivals(prompt, adapter, decoding.length - decoding.prompt):
                times.append(at)
                arrived.set()
            raise RuntimeError("The running requests ended before the adapter had loaded.")

        async def after(steps: int) -> float:
            goal = max(map(len, arrivals)) + steps
            while min(map(len, arrivals)) < goal:
                arrived.clear()
                await arrived.wait()
            return time.perf_counter()

        async with asyncio.TaskGroup() as group:
            running = [
                group.create_task(record(*one)) for one in zip(prompts, arrivals, strict=True)
            ]
            settled = await after(decoding.settling_steps)
            start = await after(decoding.quiet_steps)
            await action()
            taken = time.perf_counter() - start
            end = await after(decoding.settling_steps)
            for task in running:
                task.cancel()
        gap, floor = longest_gap(arrivals, start, end), longest_gap(arrivals, settled, start)
        return round(1e3 * gap, 3), round(1e3 * floor, 3), round(1e3 * taken, 3)
