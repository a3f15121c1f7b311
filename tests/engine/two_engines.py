"""What a program does with an `AsyncLLM` of two data-parallel engines, in its own process."""

import asyncio
import itertools

from parity import NEW_TOKENS, TOP_LOGPROBS
from trainer_side import in_memory

from moelora_plugin import load_adapter_async

RANKS = range(2)


class _Client:
    def __init__(self, engine, prompt):
        self._engine, self._prompt, self._labels = engine, prompt, map(str, itertools.count())

    async def ask(self, adapter, rank):
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=TOP_LOGPROBS
        )
        inputs, label = {"prompt_token_ids": self._prompt}, next(self._labels)
        stream = self._engine.generate(
            inputs, greedy, label, lora_request=adapter, data_parallel_rank=rank
        )
        (output,) = [one async for one in stream][-1].outputs
        steps = [{token: one.logprob for token, one in step.items()} for step in output.logprobs]
        return list(output.token_ids), steps

    async def ask_both(self, adapter):
        return await asyncio.gather(*(self.ask(adapter, rank) for rank in RANKS))


async def _error_of(call):
    try:
        await call
    except Exception as error:
        return f"{error} {error.__cause__}"


def load_while_serving(prompt, paths, machines, options):
    """The answers for each of three adapters, and the error of each mistake."""
    from vllm import AsyncEngineArgs
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

    async def change(engine, client, first):
        errors = {
            "missing": await _error_of(client.ask(LoRARequest("missing", 7, "./missing"), 0)),
            "differs": await _error_of(client.ask(LoRARequest("differs", 8, "./adapter"), 1)),
        }
        second = await client.ask_both(LoRARequest("second", 2, paths[1]))
        third = await load_adapter_async(engine, "third", 3, *in_memory(paths[2]))
        errors["full"] = await _error_of(client.ask(LoRARequest("fourth", 4, paths[0]), 0))
        await engine.remove_lora(2)
        await load_adapter_async(engine, "third", 3, *in_memory(paths[1]))
        second += await client.ask_both(third)
        third = await load_adapter_async(engine, "third", 3, *in_memory(paths[2]))
        return [await client.ask_both(first), second, await client.ask_both(third)], errors

    async def run():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        client, first, meanwhile = _Client(engine, prompt), LoRARequest("first", 1, paths[0]), []
        try:
            await engine.collective_rpc("work_in_own_folder", args=(machines,))
            await client.ask(first, 0)
            changing = asyncio.create_task(change(engine, client, first))
            while not changing.done():
                meanwhile.append(await client.ask(first, len(meanwhile) % 2))
            answers, errors = changing.result()
            return [answers[0] + meanwhile, *answers[1:]], errors
        finally:
            engine.shutdown()

    return asyncio.run(run())
