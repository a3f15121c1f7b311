"""What a trainer does in its own process: `engine.call("with_llm", function, ...)`."""

import asyncio
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from moelora_plugin import load_adapter, load_adapter_async
from moelora_plugin.errors import SetupError


def _in_memory(folder):
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    return {key: tensor.clone() for key, tensor in tensors.items()}, config


def load(llm, name, number, folder, is_poisoned=False):
    """Returns the request's path."""
    tensors, config = _in_memory(folder)
    if is_poisoned:
        tensors[max(tensors)].fill_(torch.nan)
    request = load_adapter(llm, name, number, tensors, config)
    for tensor in tensors.values():  # the trainer goes on
        tensor.zero_()
    return request.lora_path


def sleep(llm, level):
    llm.sleep(level)


def wake_up(llm):
    llm.wake_up()


def replace_during_a_request(prompt, old, new, options):
    """On an AsyncLLM: the tokens of a request begun before and of one after, and two errors."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def run():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))

        def begin(label, adapter):
            greedy = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
            inputs = {"prompt_token_ids": prompt}
            return engine.generate(inputs, greedy, label, lora_request=adapter)

        async def tokens(stream):
            return list([one async for one in stream][-1].outputs[0].token_ids)

        try:
            adapter = await load_adapter_async(engine, "policy", 1, *_in_memory(old))
            undisturbed, straddling = await tokens(begin("a", adapter)), begin("b", adapter)
            await anext(straddling)
            await load_adapter_async(engine, "policy", 1, *_in_memory(new))
            was_running = engine.output_processor.has_unfinished_requests()
            answers = undisturbed, await tokens(straddling), await tokens(begin("c", adapter))
            try:
                load_adapter(engine, "policy", 1, *_in_memory(old))
            except SetupError as error:
                return was_running, answers, str(error)
        finally:
            engine.shutdown()

    return asyncio.run(run())
