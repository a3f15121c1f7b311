"""vLLM in this process, and its logprobs for one fixed batch."""

import from_parameters
import torch
from from_parameters import draw_weights, experts_apart, parameters_apart, register_config
from judging import VOCABULARY, batch
from safetensors.torch import load_file
from tiny_config import MAX_LENGTH, save
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.renderers.base import BaseRenderer
from vllm.transformers_utils.config import _CONFIG_REGISTRY

_LORA = {"enable_lora": True, "max_lora_rank": 8}

_OPTIONS = {
    "enforce_eager": True,
    "tokenizer_mode": "hf",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_logprobs": -1,
    "max_model_len": MAX_LENGTH,
    "max_num_seqs": 8,
    # Too few for the prompts, so that steps mix prefills, their later chunks, and decoding.
    "max_num_batched_tokens": 32,
}
_DEVICE_OPTIONS = {
    "cpu": {"dtype": "float32", "kv_cache_memory_bytes": 2**25},
    "gpu": {
        "dtype": "bfloat16",
        "kv_cache_memory_bytes": 2**28,
        "gpu_memory_utilization": 0.02,
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    },
}


def preload(device):
    if device == "cpu":
        import moelora_patches.vllm.cpu.worker  # noqa: F401


def prepare(recipe, device):
    """Changes the process for good."""
    if device != "cpu":
        return
    import each_layer
    import stand_ins

    if recipe.method != "whole":
        stand_ins.without_attention()
    if recipe.stand_ins:
        getattr(stand_ins, recipe.stand_ins)()
    if recipe.method == "each layer":
        each_layer.install()


def lora_options(recipe, embeddings=None):
    if embeddings is None:
        return _LORA | {"lora_target_modules": recipe.lora_targets}
    targets = recipe.lora_targets and embeddings
    return _LORA | {"lora_target_modules": targets, "enable_lora_embedding_modules": True}


def _parameters(model):
    packed, seen = {}, set()
    for name, module in model.named_modules():
        packed |= getattr(module, "packed_modules_mapping", None) or {}
        if isinstance(module, RoutedExperts):
            parts = [getattr(module, f"ckpt_{one}_proj_name") for one in ("gate", "up", "down")]
            block = name.rpartition(".")[0]
            yield from experts_apart(block, module.w13_weight, module.w2_weight, *parts)
        elif hasattr(module, "w2s"):  # MiniCPM has experts of its own
            yield from experts_apart(f"{name}.experts", module.ws, module.w2s, "w1", "w3", "w2")
        else:
            yield from parameters_apart(name, module, packed, seen)


class FromParameters(from_parameters.FromParameters):
    """The checkpoint is made for the first model that vLLM builds, which then loads it."""

    def __init__(self, recipe, folder):
        if recipe.model_type not in _CONFIG_REGISTRY:
            register_config(recipe.model_type)
        super().__init__(recipe, folder)
        host_load = DefaultModelLoader.load_weights

        def load_weights(loader, model, *args):
            DefaultModelLoader.load_weights = host_load
            self._weights = draw_weights(_parameters(model))
            save(self._weights, self.base, recipe)
            host_load(loader, model, *args)

        DefaultModelLoader.load_weights = load_weights


class Engine:
    def __init__(self, recipe, device, checkpoint, **options):
        # vLLM would import itself once more, in a subprocess, only to inspect the model's class.
        registry._run_in_subprocess = lambda function: function()
        BaseRenderer.warmup = lambda *_, **__: None  # there is no tokenizer
        # This router kernel needs the CuTe DSL, and is no part of LoRA.
        GateLinear.allow_bf16x3_router_gemm = property(lambda _: False, lambda *_: None)
        options |= _OPTIONS | _DEVICE_OPTIONS[device]
        self._llm = LLM(str(checkpoint), **options | recipe.engine)
        self._count, self._batch = 0, batch(device)

    def model_class(self):
        (kind,) = self._llm.apply_model(type)
        return f"{kind.__module__}.{kind.__name__}"

    def add(self, folder):
        self._count += 1
        adapter = LoRARequest(f"adapter-{self._count}", self._count, str(folder))
        self._llm.llm_engine.add_lora(adapter)
        return adapter

    def reload(self, checkpoint):
        weights = load_file(checkpoint / "model.safetensors").items()
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})

    def logprobs(self, adapter=None):
        """For each request of the batch, [positions, vocabulary]."""
        results = self._llm.generate(
            [{"prompt_token_ids": one.prompt} for one in self._batch],
            [
                SamplingParams(
                    temperature=0,
                    max_tokens=len(one.forced),
                    ignore_eos=True,
                    detokenize=False,
                    logit_bias={one.forced[0]: 100},
                    logprobs=VOCABULARY,
                    prompt_logprobs=VOCABULARY,
                )
                for one in self._batch
            ],
            lora_request=[adapter if one.is_adapted else None for one in self._batch],
            use_tqdm=False,
        )
        tables = []
        for request, result in zip(self._batch, results, strict=True):
            (output,) = result.outputs
            assert list(output.token_ids) == request.forced, output
            steps = [*(result.prompt_logprobs or [])[1:], *output.logprobs]
            tables.append(torch.tensor([[s[t].logprob for t in range(VOCABULARY)] for s in steps]))
        return tables

    def stop(self):
        self._llm.llm_engine.engine_core.shutdown()
        del self._llm
        cleanup_dist_env_and_memory()
