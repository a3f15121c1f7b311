"""The engine side of `demo` and `verify`. Run it as a module, with the arguments JOB RESULT.

A job has the engine's options, adapters by name, and requests. Each request has a prompt, its
sampling options, and an adapter's name or None.
"""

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


def _pairs(steps: Any) -> list[list[tuple[int, float]]]:
    return [[(token, one.logprob) for token, one in step.items()] for step in steps or () if step]


def _answer(result: Any) -> dict[str, Any]:
    output = result.outputs[0]
    return {
        "tokens": list(output.token_ids),
        "logprobs": _pairs(output.logprobs),
        "prompt_logprobs": _pairs(result.prompt_logprobs),
        "error": str(output.stop_reason) if output.finish_reason == "error" else None,
    }


def serve(job: dict[str, Any]) -> dict[str, Any]:
    adapters = {
        name: LoRARequest(name, number, path)
        for number, (name, path) in enumerate(job["adapters"].items(), start=1)
    }
    llm, requests = LLM(**job["engine"], enable_lora=True, max_loras=len(adapters)), job["requests"]
    results = llm.generate(
        [request["prompt"] for request in requests],
        [SamplingParams(temperature=0, **request["sampling"]) for request in requests],
        lora_request=[adapters.get(request["adapter"]) for request in requests],
        use_tqdm=False,
    )
    origins = llm.apply_model(_moe_layer_origins)[0]
    return {
        "outputs": [_answer(result) for result in results],
        "moe_layers": len(origins),
        "moelora_layers": sum(origin.startswith("moelora_patches.") for origin in origins),
    }


if __name__ == "__main__":
    job_file, result_file = map(Path, sys.argv[1:])
    result_file.write_text(json.dumps(serve(json.loads(job_file.read_text()))))
