"""One engine of the benchmark, as the worker that `moelora_plugin.bench.fleet` drives."""

import os
import pickle
import random
import time
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

from moelora_patches.patching import HostMethod, Patches, Seam
from moelora_patches.vllm.bench import random_weights
from moelora_plugin import settings
from moelora_plugin.bench.presets import SLOTS, TOKEN_IDS
from moelora_plugin.bench.results import EngineFacts
from moelora_plugin.bench.scenarios import Case, EngineSpec
from moelora_plugin.bench.worker import serve

_MOE_KERNEL = Seam("vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEKernel.apply")


def is_served_by_moelora(model: torch.nn.Module) -> bool:
    return any(type(m).__module__.startswith("moelora_patches") for m in model.modules())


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


def _require_tuned_config(spec: EngineSpec, folder: Path) -> None:
    """Or vLLM would quietly take its default."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name

    name = get_config_file_name(spec.model.preset.experts, spec.model.preset.width, None)
    if not (folder / name).is_file():
        raise RuntimeError(f"{folder} has no {name}. Run `moelora tune` for this shape and GPU.")


def _options(spec: EngineSpec) -> dict[str, Any]:
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "quantization": "fp8" if spec.model.base == "fp8" else None,
        "max_model_len": 2048,
        "max_num_seqs": max(case.requests for case in spec.cases),
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": spec.kv_cache_bytes,
        "gpu_memory_utilization": 0.01,  # only a check at start, given the line above
        "compilation_config": {
            "cudagraph_capture_sizes": [case.requests for case in spec.cases if case.lengths]
        },
    }
    if spec.adapter:
        options.update(enable_lora=True, max_loras=SLOTS, max_lora_rank=spec.max_rank)
        options.update(lora_target_modules=None if spec.adapter.on_attention else ["experts"])
    return options


class BenchEngine:
    def start(self, spec: EngineSpec, model: Path, shared_weights: bytes | None) -> None:
        self._cases = spec.cases
        self._adapters: list[LoRARequest] = []
        self._shared: list[torch.Tensor] = pickle.loads(shared_weights) if shared_weights else []
        # vLLM would import itself once more, in a subprocess, only to inspect the model's class.
        registry._run_in_subprocess = lambda function: function()
        if spec.tuned_folder:
            _require_tuned_config(spec, spec.tuned_folder)
        with random_weights.drawn_while_loading(self._shared):
            self._llm = LLM(str(model), **_options(spec))
        self._llm.apply_model(random_weights.set_norms_and_embeddings)
        if self._llm.apply_model(is_served_by_moelora) != [settings.is_selected()]:
            raise RuntimeError(
                "The plugin did not load. Name moelora in VLLM_PLUGINS, or unset it."
            )

    def unload(self) -> None:
        while self._adapters:
            self._llm.llm_engine.remove_lora(self._adapters.pop().lora_int_id)

    def load(self, folder: Path) -> float:
        """Seconds, into the next slot."""
        number = len(self._adapters) + 1
        self._adapters.append(LoRARequest(f"adapter{number}", number, str(folder)))
        start = time.perf_counter()
        self._llm.llm_engine.add_lora(self._adapters[-1])
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def get_ready(self, adapter: Path | None) -> EngineFacts:
        """Fills the slots that are still empty, and warms each case up."""
        while adapter and len(self._adapters) < SLOTS:
            self.load(adapter)
        facts = EngineFacts(
            torch.cuda.memory_allocated() + self._llm.apply_model(self._shared_bytes)[0],
            round(self._adapter_effect(), 4) if adapter else 0,
            round(self._experts_met(), 4),
        )
        for case in self._cases:
            for with_adapters in {False, bool(adapter)}:
                self.generate(case, case.lengths[0] if case.lengths else 1, with_adapters, seed=0)
        return facts

    def _shared_bytes(self, model: torch.nn.Module) -> int:
        """torch's own count leaves out what another process allocated."""
        in_use = {parameter.data_ptr() for parameter in model.parameters()}
        return sum(weight.nbytes for weight in self._shared if weight.data_ptr() in in_use)

    def _adapter_effect(self) -> float:
        """An engine that skipped its adapters would be fast too."""
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = self._llm.generate(
            random_prompts(1, 64, 0) * 2,
            scoring,
            lora_request=[None, self._adapters[0]],
            use_tqdm=False,
        )
        return logprob_distance(*outputs)

    def _experts_met(self) -> float:
        """The least share, of any layer's experts, that one prompt meets."""
        shares = []

        def decorate(host_apply: HostMethod) -> HostMethod:
            def apply(kernel: Any, **call: Any) -> Any:
                chosen = call["topk_ids"]
                shares.append(len(chosen[chosen >= 0].unique()) / len(call["w1"]))
                return host_apply(kernel, **call)

            return apply

        patches = Patches()
        patches.replace(_MOE_KERNEL, decorate)
        try:
            # Longer than any CUDA graph, whose replay would not call the decorator.
            self.generate(Case("routing", 1, 256), 1, with_adapters=False, seed=0)
        finally:
            patches.undo()
        return min(shares)

    def generate(self, case: Case, new_tokens: int, with_adapters: bool, seed: int) -> float:
        """Milliseconds from the first request to the last token."""
        prompts = random_prompts(case.requests, case.prompt, seed)
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        loras = [self._adapters[i % SLOTS] for i in range(len(prompts))] if with_adapters else None
        start = time.perf_counter()
        self._llm.generate(prompts, sampling, lora_request=loras, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)

    def decode(self, case: Case, with_adapters: bool, seed: int) -> float:
        """Milliseconds for one step. The prefill stays outside: its jitter alone would be 5%."""
        assert case.lengths is not None
        engine, (short, long), ends = self._llm.llm_engine, case.lengths, []
        host_step = engine.step

        def step() -> Any:
            outputs = host_step()
            ends.append(time.perf_counter())
            return outputs

        engine.step = step
        try:
            # One more, since the last step has no next one to prepare.
            self.generate(case, long + 1, with_adapters, seed)
        finally:
            del engine.step
        return 1e3 * (ends[-2] - ends[-2 - (long - short)]) / (long - short)


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1")
    serve(BenchEngine())
