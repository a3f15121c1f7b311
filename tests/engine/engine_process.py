"""The engine side of the offline tests: imports vLLM once, then forks a process per engine."""

import json
import os
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path


class Probe:
    """Methods added to vLLM's worker."""

    def moe_layer_classes(self):
        from vllm.lora.layers.fused_moe import FusedMoEWithLoRA

        layers = [m for m in self.get_model().modules() if isinstance(m, FusedMoEWithLoRA)]
        return [f"{type(layer).__module__}.{type(layer).__name__}" for layer in layers]

    def negate_the_embedding(self):
        """The CPU platform keeps its weights in a sleep, where a GPU would hold none to compare."""
        embedding = self.get_model().model.embed_tokens
        getattr(embedding, "base_layer", embedding).weight.data.neg_()

    def add_lora_from_tensors(self, name, number, folder):
        from safetensors.torch import load_file
        from vllm.lora.request import _TensorLoRARequest

        request = _TensorLoRARequest(
            name,
            number,
            "not-on-disk",
            _lora_tensors=load_file(Path(folder, "adapter_model.safetensors")),
            _peft_config=json.loads(Path(folder, "adapter_config.json").read_text()),
        )
        return self.add_lora(request)


def _greedy():
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


class Commands:
    def start(self, selected, variables=(), before=None, instead=None, **options):
        from vllm import LLM
        from vllm.model_executor.models import registry

        # vLLM would import itself once more, in a subprocess, only to inspect the model's class.
        registry._run_in_subprocess = lambda function: function()
        os.environ.update(variables, MOELORA=str(int(selected)))
        if before:
            before()
        if instead:  # it makes an engine of another kind
            return instead(options)
        self.llm = LLM(worker_extension_cls="engine_process.Probe", **options)

    def generate(self, prompts, adapters, **sampling):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        results = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(**sampling),
            lora_request=[adapter and LoRARequest(*adapter) for adapter in adapters],
            use_tqdm=False,
        )
        answers, self._cached = [], [result.num_cached_tokens for result in results]
        for result in results:
            output = result.outputs[0]
            steps = [*(result.prompt_logprobs or []), *(output.logprobs or [])]
            logprobs = [{t: entry.logprob for t, entry in step.items()} for step in steps if step]
            answers.append((list(output.token_ids), logprobs))
        return answers

    def cached_tokens(self):
        """Of each prompt in the last batch."""
        return self._cached

    def next_logprobs(self, prompts, adapters):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        results = self.llm.generate(
            prompts,
            SamplingParams(temperature=0, max_tokens=1, logprobs=20),
            lora_request=[adapter and LoRARequest(*adapter) for adapter in adapters],
            use_tqdm=False,
        )
        steps = (result.outputs[0].logprobs[0] for result in results)
        return [{token: entry.logprob for token, entry in step.items()} for step in steps]

    def outcomes(self, prompts, adapters, **request_options):
        """Each request's tokens, or the reason for which it failed."""
        from vllm.lora.request import LoRARequest

        results = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            _greedy(),
            lora_request=[one and LoRARequest(*one, **request_options) for one in adapters],
            use_tqdm=False,
        )
        outputs = [result.outputs[0] for result in results]
        return [o.stop_reason if o.finish_reason == "error" else list(o.token_ids) for o in outputs]

    def embed(self, prompt, adapters):
        """The prompt's embedding under each adapter, or the reason for which it failed."""
        from vllm.lora.request import LoRARequest

        results = self.llm.embed(
            [{"prompt_token_ids": prompt}] * len(adapters),
            lora_request=[adapter and LoRARequest(*adapter) for adapter in adapters],
            use_tqdm=False,
        )
        return [r.error.message if getattr(r, "error", 0) else r.outputs.embedding for r in results]

    def classify(self, prompts, adapters, task):
        """The logits of each prompt, or of each of its tokens."""
        from vllm import PoolingParams
        from vllm.lora.request import LoRARequest

        results = self.llm.encode(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            PoolingParams(use_activation=False),
            lora_request=[adapter and LoRARequest(*adapter) for adapter in adapters],
            pooling_task=task,
            use_tqdm=False,
        )
        return [result.outputs.data.tolist() for result in results]

    def begin(self, prompt, adapter):
        """Runs a request up to its first token."""
        from vllm.lora.request import LoRARequest

        engine, prompt = self.llm.llm_engine, {"prompt_token_ids": prompt}
        engine.add_request("begun", prompt, _greedy(), lora_request=LoRARequest(*adapter))
        while not engine.step():
            pass

    def finish(self):
        results = []
        while self.llm.llm_engine.has_unfinished_requests():
            results += self.llm.llm_engine.step()
        return list(results[-1].outputs[0].token_ids)

    def add_lora(self, *fields, **options):
        from vllm.lora.request import LoRARequest

        return self.llm.llm_engine.add_lora(LoRARequest(*fields, **options))

    def with_llm(self, function, *args):
        return function(self.llm, *args)

    def on_engine(self, method, *args):
        return getattr(self.llm.llm_engine, method)(*args)

    def on_workers(self, method, *args):
        return self.llm.collective_rpc(method, args=args)

    def compilation(self):
        config = self.llm.llm_engine.vllm_config.compilation_config
        return config.mode.name, config.cudagraph_mode.name

    def stop(self):
        if hasattr(self, "llm"):
            self.llm.llm_engine.engine_core.shutdown()


def _obey(connection):
    commands, name = Commands(), None
    while name != "stop":
        name, args, kwargs = connection.recv()
        try:
            reply = True, getattr(commands, name)(*args, **kwargs)
        except Exception as error:
            traceback.print_exc()
            reply = False, f"{type(error).__name__}: {error}"
        connection.send(reply)


def _fork_engines(control):
    # A process that has touched CUDA cannot fork, so GPU engines import for themselves.
    if os.environ["MOELORA_CPU"] != "0":
        from vllm import LLM  # noqa: F401

        # isort: split
        import moelora_patches.vllm.cpu.worker  # noqa: F401

    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        pipe, log = descriptors
        if os.fork() == 0:
            os.dup2(log, 1)
            os.dup2(log, 2)
            try:
                _obey(Connection(pipe))
            finally:
                os._exit(0)
        os.close(pipe)
        os.close(log)


if __name__ == "__main__":
    _fork_engines(socket.socket(fileno=int(sys.argv[1])))
