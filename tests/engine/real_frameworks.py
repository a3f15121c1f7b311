"""Three updates of one adapter through each RL framework's own code, in the engine's process.

Each function takes the adapters' folders and a prompt for each, and returns each step's answer.
"""

import asyncio
import dataclasses
import os
import site
import sys
import threading
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import typing_extensions
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from trainer_side import in_memory
from transformers import AutoModelForCausalLM


def _rollout(llm, prompt, request):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, lora_request=request)
    steps = result.outputs[0].logprobs
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
    return list(result.outputs[0].token_ids), logprobs


def _config(folder):
    return dataclasses.asdict(LoraConfig.from_pretrained(folder))


def verl(folders, prompts, options):
    from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as transfer
    from verl.workers.rollout.vllm_rollout import utils
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    os.environ["VERL_RAY_JOB_ID"] = f"moelora-test-{os.getpid()}"  # it names the socket
    extension = f"{utils.__name__}.vLLMColocateWorkerExtension"
    llm = LLM(**options, worker_extension_cls=extension, load_format="dummy")
    llm.collective_rpc("monkey_patch_model", args=(llm.model_config.get_vocab_size(),))
    (address,) = llm.collective_rpc("_get_zmq_handle")

    def send(tensors, **how):
        sender = transfer.BucketedWeightSender(address, 1, use_shm=True)
        sending = sender.async_send_weights(tensors.items())
        trainer = threading.Thread(target=asyncio.run, args=(sending,), daemon=True)
        trainer.start()
        llm.collective_rpc("update_weights_from_ipc", kwargs={"use_shm": True, **how})
        trainer.join()

    transfer.get_torch_device = mock.Mock()  # it waits for a GPU, and empties its cache
    base = load_file(Path(options["model"], "model.safetensors"))
    send(base, peft_config=_config(folders[0]), base_sync_done=False)
    request = LoRARequest(utils.VLLM_LORA_NAME, utils.VLLM_LORA_INT_ID, utils.VLLM_LORA_PATH)
    for folder, prompt in zip(folders, prompts, strict=True):
        llm.sleep(level=1)
        llm.wake_up(["weights"])
        send(in_memory(folder)[0], peft_config=_config(folder), base_sync_done=True)
        llm.wake_up(["kv_cache"])
        assert request.lora_int_id in llm.llm_engine.list_loras()
        yield _rollout(llm, prompt, request)


def ms_swift(folders, prompts, options):
    from swift.infer_engine.grpo_vllm_engine import GRPOVllmEngine
    from swift.rlhf_trainers import utils
    from vllm import LLM

    utils.patch_vllm_load_adapter()
    llm = LLM(**options)
    engine = SimpleNamespace(engine=llm.llm_engine, enable_lora=True)
    names = utils.VLLM_LORA_NAME, utils.VLLM_LORA_INT_ID, utils.VLLM_LORA_PATH
    for folder, prompt in zip(folders, prompts, strict=True):
        sent = {"peft_config": _config(folder), "lora_tensors": in_memory(folder)[0]}
        llm.llm_engine.add_lora(utils.TensorLoRARequest(*names, load_inplace=True, **sent))
        yield _rollout(llm, prompt, GRPOVllmEngine._get_grpo_lora_request(engine))


def unsloth(folders, prompts, options):
    os.environ["UNSLOTH_IS_PRESENT"] = "1"
    from unsloth_zoo import vllm_utils
    from vllm import LLM

    vllm_utils.patch_vllm()
    base = AutoModelForCausalLM.from_pretrained(options["model"])
    vllm_utils.patch_vllm_stacked_moe_lora(base.config)
    llm = LLM(**options)
    for step, (folder, prompt) in enumerate(zip(folders, prompts, strict=True)):
        model = PeftModel.from_pretrained(type(base).from_pretrained(options["model"]), folder)
        model.vllm_engine = llm
        request = vllm_utils.load_lora(model, f"{folder}-{step}-config", load_tensors=True)
        yield _rollout(llm, prompt, request)


def areal(folders, prompts, options):
    from areal.engine.vllm_ext import vllm_worker_extension as extension
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    llm = LLM(**options, worker_extension_cls=f"{extension.__name__}.VLLMWorkerExtension")
    groups = {"weight_update_groups": {"trainer": None}, "_lora_partial_shards": {}}
    llm.collective_rpc(lambda wrapper: vars(wrapper.worker).update(groups))

    def call(method, *arguments):
        assert llm.collective_rpc(method, args=arguments) == [(True, "Success")]

    for step, (folder, prompt) in enumerate(zip(folders, prompts, strict=True)):
        name, (tensors, config) = "policy", in_memory(folder)
        if not step:
            call("areal_update_weights_lora", folder, name, 1, "base")
        else:
            sent = list(tensors.values())
            meta = [*tensors], [one.dtype for one in sent], [one.shape for one in sent], "trainer"
            lora = config["target_modules"], config["r"], config["lora_alpha"], "none", "base"
            call("areal_set_weight_meta_lora", *meta, name, 1, *lora)
            # There is no trainer's process to be the source.
            receive = lambda into, sent=sent, **_: into.copy_(sent.pop(0))  # noqa: E731
            with mock.patch("torch.distributed.broadcast", receive):
                call("areal_update_weight_lora_xccl")
        yield _rollout(llm, prompt, LoRARequest(name, 1, folders[0]))


def serve_with_skyrl(folder, *flags):
    site.addsitedir(folder)
    typing.TypedDict = typing_extensions.TypedDict  # or its configs need Python 3.12
    from skyrl.backends.skyrl_train.inference_servers import vllm_server_actor
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # Its own parser of flags, and its call for a socket, are for an older vLLM.
    listen = vllm_server_actor.create_server_socket
    vllm_server_actor.create_server_socket = lambda address: listen(address, reuse_port=False)
    options = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    asyncio.run(vllm_server_actor._build_and_serve_vllm_server(options))


def drive(name, folders, prompts, options):
    os.chdir(Path(options["model"]).parent)  # Unsloth writes a cache where it runs
    return list(globals()[name.lower().replace("-", "_")](folders, prompts, options))


if __name__ == "__main__":
    serve_with_skyrl(*sys.argv[1:])
