"""Score prompts through SGLang."""

import math
from pathlib import Path
from typing import Any

from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.ranks import least_rank_limit
from moelora_plugin.commands import serving
from moelora_plugin.errors import AdapterError, SetupError
from moelora_plugin.settings import CpuMode

SPARE_POSITIONS = 8  # SGLang refuses a prompt that comes closer to the model's limit
_ON_THE_CPU = {"device": "cpu", "attention_backend": "torch_native"}


def score(
    model: str, path: Path, adapter: Adapter, sequences: list[list[int]], dtype: str, mode: CpuMode
) -> list[float]:
    """The logprob of each token but a sequence's first, without and then with the adapter."""
    engine: dict[str, Any] = {
        "model_path": model,
        "dtype": dtype,
        "enable_lora": True,
        "max_lora_rank": least_rank_limit(adapter),
        "lora_target_modules": ["all"],  # SGLang asks for it, and moelora ignores it
        "max_running_requests": 16,
        "max_total_tokens": 4096,
        "chunked_prefill_size": 1024,  # bounds the logits of the prompts
        "disable_decode_cuda_graph": True,
        "disable_prefill_cuda_graph": True,
        "disable_radix_cache": True,
        "skip_tokenizer_init": True,
    }
    job = {
        "engine": engine if mode is CpuMode.OFF else engine | _ON_THE_CPU,
        "adapter": str(path.absolute()),
        "sequences": sequences,
    }
    result = serving.serve("sglang", job, mode)
    if not result["has_moelora"]:
        raise SetupError(
            "SGLang would run without moelora. If SGLANG_PLUGINS is set, add moelora to it."
        )
    if refusal := result.get("refusal"):
        raise AdapterError(refusal.removeprefix("moelora "))
    return [math.nan if value is None else value for value in result["logprobs"]]
