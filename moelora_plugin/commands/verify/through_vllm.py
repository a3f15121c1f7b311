"""Score prompts through vLLM."""

from pathlib import Path
from typing import Any

from moelora_plugin import compat
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.commands import serving
from moelora_plugin.commands.engine_rules import (
    RankFlags,
    needs_embedding_flag,
    needs_plain_attention,
    needs_tower_flag,
)
from moelora_plugin.errors import AdapterError, SetupError
from moelora_plugin.settings import CpuMode

SPARE_POSITIONS = 1  # for the token that each request generates
_NAME = "verified"


def _requests(tokens: list[int], adapter: str | None, by_prefix: bool) -> list[dict[str, Any]]:
    asked: list[tuple[list[int], dict[str, Any]]] = [(tokens, {"prompt_logprobs": 0})]
    if by_prefix:
        asked = [(tokens[:n], {"logprob_token_ids": [tokens[n]]}) for n in range(1, len(tokens))]
    return [
        {
            "prompt": {"prompt_token_ids": prompt},
            "adapter": adapter,
            "sampling": {"max_tokens": 1, "detokenize": False, **sampling},
        }
        for prompt, sampling in asked
    ]


def score(
    model: str,
    path: Path,
    adapter: Adapter,
    sequences: list[list[int]],
    dtype: str,
    mode: CpuMode,
    scratch: Path,
) -> list[float]:
    """The logprob of each token but a sequence's first, without and then with the adapter."""
    # These releases give no prompt logprobs once lm_head can take LoRA: each token is a request.
    has_embeddings = needs_embedding_flag(adapter)
    by_prefix = has_embeddings and compat.is_since(compat.installed_version("vllm"), "0.35")
    job = {
        "engine": {
            "model": model,
            "dtype": dtype,
            "max_lora_rank": RankFlags().raised_for(adapter).max_lora_rank,
            "enable_lora_embedding_modules": has_embeddings,
            "enable_tower_connector_lora": needs_tower_flag(adapter),
            "max_model_len": max(map(len, sequences)) + 1,
            "max_num_seqs": 16,
            "max_num_batched_tokens": 1024,  # bounds the logits of the prompts
            "enforce_eager": True,
        },
        "adapters": {_NAME: str(path.absolute())},
        "requests": [
            request
            for name in (None, _NAME)
            for tokens in sequences
            for request in _requests(tokens, name, by_prefix)
        ],
    }
    variables = {"VLLM_MLA_DISABLE": "1"} if needs_plain_attention(adapter) else {}
    result = serving.serve(job, mode, scratch, **variables)
    if result["moelora_layers"] < result["moe_layers"]:
        raise SetupError("vLLM ran without moelora. If VLLM_PLUGINS is set, add moelora to it.")
    if refusal := next((output["error"] for output in result["outputs"] if output["error"]), None):
        raise AdapterError(refusal.removeprefix("moelora ").replace(f" {_NAME!r}", "", 1))
    kind = "logprobs" if by_prefix else "prompt_logprobs"
    steps = [dict(step) for output in result["outputs"] for step in output[kind]]
    following = [token for tokens in sequences for token in tokens[1:]] * 2
    return [step[token] for step, token in zip(steps, following, strict=True)]
