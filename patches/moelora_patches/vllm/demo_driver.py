"""The engine side of `moelora demo`: python -m moelora_patches.vllm.demo_driver JOB RESULT"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def _moe_layer_origins(model: torch.nn.Module) -> list[str]:
    """The Python module that defines each MoE LoRA layer's class."""
    from vllm.lora.layers.fused_moe import FusedMoEWithLoRA

    return [type(each).__module__ for each in model.modules() if isinstance(each, FusedMoEWithLoRA)]


def serve(job: dict[str, Any]) -> dict[str, Any]:
    adapters = {
        name: LoRARequest(name, number, path)
        for number, (name, path) in enumerate(job["adapters"].items(), start=1)
    }
    llm = LLM(
        job["model"],
        dtype="float16",
        enable_lora=True,
        max_loras=len(adapters),
        max_num_seqs=len(job["requests"]),
        max_num_batched_tokens=256,
        # A toy needs neither compilation nor much of a GPU that others may be using.
        enforce_eager=True,
        attention_backend="TRITON_ATTN",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=16 * 2**20,
    )
    results = llm.generate(
        [prompt for _, prompt in job["requests"]],
        SamplingParams(temperature=0, max_tokens=job["max_tokens"], logprobs=3),
        lora_request=[adapters.get(name) for name, _ in job["requests"]],
        use_tqdm=False,
    )
    outputs = [
        {
            "text": output.text,
            "tokens": list(output.token_ids),
            "logprobs": [
                [(token, entry.logprob) for token, entry in step.items()]
                for step in output.logprobs
            ],
        }
        for output in (result.outputs[0] for result in results)
    ]
    return {"outputs": outputs, "moe_layers": llm.apply_model(_moe_layer_origins)[0]}


if __name__ == "__main__":
    job_file, result_file = map(Path, sys.argv[1:])
    result_file.write_text(json.dumps(serve(json.loads(job_file.read_text()))))
