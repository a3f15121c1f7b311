"""One engine of the benchmark, driven over the pipe whose descriptor is the argument."""

import os
import random
import sys
import time
from multiprocessing.connection import Connection

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from moelora_plugin import settings
from moelora_plugin.bench.engine import CASES
from moelora_plugin.bench.presets import SLOTS

_TOKEN_IDS = 3000  # within the vocabulary at any depth


def _spread_routing(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that every token takes the same experts."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1)
        else:
            parameter.data.normal_(0, 4 if "embed" in name else 0.02)


def _is_served_by_moelora(model: torch.nn.Module) -> bool:
    return any(type(m).__module__.startswith("moelora_patches") for m in model.modules())


def _prompts(count: int, length: int, seed: int) -> list[dict[str, list[int]]]:
    pick = random.Random(seed)
    return [{"prompt_token_ids": pick.choices(range(_TOKEN_IDS), k=length)} for _ in range(count)]


class BenchEngine:
    def start(self, model: str, rank: int | None) -> None:
        """With no LoRA at all, if `rank` is None."""
        decode_batches = [case.requests for case in CASES if case.is_decode]
        options = {
            "dtype": "bfloat16",
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": 2048,
            "max_num_seqs": max(decode_batches),
            "max_num_batched_tokens": 8192,
            "enable_prefix_caching": False,
            "kv_cache_memory_bytes": 3 << 29,
            "gpu_memory_utilization": 0.1,  # only a check at start, given the line above
            "compilation_config": {"cudagraph_capture_sizes": decode_batches},
        }
        self._adapters: list[LoRARequest] = []
        if rank:
            options.update(enable_lora=True, max_loras=SLOTS, max_lora_rank=rank)
            options.update(lora_target_modules=["experts"])
        self._llm = LLM(model, **options)
        self._llm.apply_model(_spread_routing)
        if self._llm.apply_model(_is_served_by_moelora) != [settings.is_selected()]:
            raise RuntimeError(
                "The plugin did not load. Name moelora in VLLM_PLUGINS, or unset it."
            )

    def facts(self) -> dict[str, float]:
        return {
            "gpu_bytes": torch.cuda.memory_allocated(),
            "adapter_effect": round(self._adapter_effect(), 4) if self._adapters else 0,
        }

    def unload(self) -> None:
        while self._adapters:
            self._llm.llm_engine.remove_lora(self._adapters.pop().lora_int_id)

    def load(self, folder: str, slot: int) -> float:
        request = LoRARequest(f"adapter{slot}", slot + 1, folder)
        self._adapters.append(request)
        start = time.perf_counter()
        self._llm.llm_engine.add_lora(request)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _adapter_effect(self) -> float:
        """An engine that skipped its adapters would be fast too."""
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = self._llm.generate(
            _prompts(1, 64, 0) * 2, scoring, lora_request=[None, self._adapters[0]], use_tqdm=False
        )
        base, adapted = (
            torch.tensor([next(iter(at.values())).logprob for at in output.prompt_logprobs[1:]])
            for output in outputs
        )
        return float((adapted - base).abs().mean())

    def generate(
        self, requests: int, prompt: int, new_tokens: int, with_adapters: bool, seed: int
    ) -> float:
        """Milliseconds from the first request to the last token."""
        prompts = _prompts(requests, prompt, seed)
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        loras = [self._adapters[i % SLOTS] for i in range(requests)] if with_adapters else None
        start = time.perf_counter()
        self._llm.generate(prompts, sampling, lora_request=loras, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)


def main() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1")
    engine, pipe = BenchEngine(), Connection(int(sys.argv[1]))
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments))


if __name__ == "__main__":
    main()
