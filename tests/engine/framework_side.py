"""The calls by which RL frameworks drive an engine, each in its own convention."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from trainer_side import in_memory

from moelora_plugin.commands.bench.process_memory import own_bytes


def with_tensors(name, number, path, folder, device="cpu", **options):
    """As verl and ms-swift subclass the request."""
    from vllm.lora.request import LoRARequest

    class WithTensors(LoRARequest):
        peft_config: Any = None
        lora_tensors: Any = None

    tensors, config = in_memory(folder, device)
    return WithTensors(name, number, path, peft_config=config, lora_tensors=tensors, **options)


def add_in_worker(worker, name, number, path, folder):
    """verl."""
    worker.remove_lora(number)
    return worker.add_lora(with_tensors(name, number, path, folder, worker.device))


def add_in_front_end(llm, name, number, path, folder):
    """ms-swift."""
    return llm.llm_engine.add_lora(with_tensors(name, number, path, folder, load_inplace=True))


def add_to_manager(worker, number, folder):
    """AReaL, which has vLLM read the tensors."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    manager = worker.model_runner.lora_manager
    assert manager._adapter_manager._registered_adapters[number].loras is not None
    tensors, config = in_memory(folder)
    helper = PEFTHelper.from_dict({k: config[k] for k in ("r", "lora_alpha", "target_modules")})
    built = LoRAModel.from_lora_tensors(number, tensors, helper, device="cpu", dtype=torch.float16)
    manager.remove_adapter(number)
    manager._adapter_manager._add_adapter(built)
    manager._adapter_manager.activate_adapter(number)


class OwnRequest:
    """Unsloth's class is no subclass of vLLM's, and has neither a path nor `load_inplace`."""

    lora_path = ""

    def __init__(self, number, folder):
        self.lora_name, self.lora_int_id = str(number), number
        self.lora_tensors, self.lora_config = in_memory(folder)


def generate_with_tensors(llm, prompts, numbers, folders):
    """Each prompt's tokens."""
    from vllm import SamplingParams

    made = {key: OwnRequest(*key) for key in zip(numbers, folders, strict=True)}
    results = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=3, ignore_eos=True),
        lora_request=[made[key] for key in zip(numbers, folders, strict=True)],
        use_tqdm=False,
    )
    return [list(result.outputs[0].token_ids) for result in results]


def patch_the_hosts_loader(worker, is_on):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    if is_on:
        LRUCacheWorkerLoRAManager._load_adapter = lambda *_: None
    else:
        del LRUCacheWorkerLoRAManager._load_adapter


def _wrapped_name(name):
    module, _, leaf = name.rpartition(".")
    return f"{module}.base_layer.{leaf}" if module.endswith("_proj") else name


def sync_base_weights(worker, checkpoint, how):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    weights, model = load_file(Path(checkpoint, "model.safetensors")), worker.get_model()
    if how == "reload":
        return worker.reload_weights(weights_iterator=iter(weights.items()))
    rename = _wrapped_name if how == "wrapped names" else str
    for name, weight in weights.items():  # one at a time, as TRL sends them
        model.load_weights([(rename(name), weight)])
    with set_current_vllm_config(worker.vllm_config):  # as verl ends a sync
        process_weights_after_loading(model, worker.model_config, worker.device)


def memory_over_replacements(llm, folder, count, device):
    """Our own bytes and the GPU's, after a tenth of the replacements and after all."""
    from vllm import SamplingParams

    sizes, request = [], with_tensors("policy", 1, "absent", folder, device, load_inplace=True)
    for done in range(count + 1):
        llm.sleep(level=1)
        if done in (count // 10, count):
            torch.cuda.empty_cache()
            on_gpu = torch.cuda.memory_reserved() + sum(llm.collective_rpc(_reserved))
            processes = os.getpid(), *(one.pid for one in psutil.Process().children())
            sizes.append((sum(map(own_bytes, processes)), on_gpu))
        llm.wake_up()
        for tensor in request.lora_tensors.values():
            tensor.mul_(0.999)
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=1), lora_request=request)
    return sizes


def _reserved(worker):
    return torch.cuda.memory_reserved()


def spoil_base_weights(worker):
    for parameter in worker.get_model().parameters():
        parameter.data.zero_()
