"""What a trainer does in its own process: `engine.call("with_llm", function, ...)`."""

import asyncio
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from moelora_plugin import load_adapter, load_adapter_async
from moelora_plugin.errors import SetupError


def in_memory(folder, device="cpu"):
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}, config


def load(llm, name, number, folder, is_poisoned=False, others=None, device="cpu"):
    """Returns the request's path."""
    tensors, config = in_memory(folder, device)
    tensors |= {key: torch.tensor(values) for key, values in (others or {}).items()}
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


def checkpoint_the_workers(llm, is_active):
    """As the sleep of vLLM's CUDA checkpoint executor, which needs a GPU, leaves it."""
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    executor._checkpoint_active = is_active
    if is_active:
        executor.collective_rpc = None
    else:
        del executor.collective_rpc


def replace_during_a_request(prompt, old, new, options, device="cpu"):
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
            adapter = await load_adapter_async(engine, "policy", 1, *in_memory(old, device))
            undisturbed, straddling = await tokens(begin("a", adapter)), begin("b", adapter)
            await anext(straddling)
            await load_adapter_async(engine, "policy", 1, *in_memory(new, device))
            was_running = engine.output_processor.has_unfinished_requests()
            answers = undisturbed, await tokens(straddling), await tokens(begin("c", adapter))
            try:
                load_adapter(engine, "policy", 1, *in_memory(old))
            except SetupError as error:
                return was_running, answers, str(error)
        finally:
            engine.shutdown()

    return asyncio.run(run())


def allow_compilation():
    """The platform with no GPU turns it off, since it takes minutes."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode, CUDAGraphMode
    from vllm.platforms import current_platform

    def apply_defaults(config):
        compilation = config.compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
        compilation.cudagraph_mode, compilation.custom_ops = CUDAGraphMode.NONE, ["none"]
        compilation.compile_sizes = []

    FixFunctionalizationPass.__call__ = lambda *_: None  # it names vLLM's compiled ops
    type(current_platform).apply_config_platform_defaults = staticmethod(apply_defaults)
