"""Score prompts through vLLM."""

from pathlib import Path

from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.commands import serving
from moelora_plugin.commands.engine_rules import RankFlags, needs_tower_flag
from moelora_plugin.errors import AdapterError, SetupError
from moelora_plugin.settings import CpuMode

SPARE_POSITIONS = 1  # for the token that each request generates
_NAME = "verified"


def score(
    model: str, path: Path, adapter: Adapter, sequences: list[list[int]], dtype: str, mode: CpuMode
) -> list[float]:
    """The logprob of each token but a sequence's first, without and then with the adapter."""
    sampling = {"max_tokens": 1, "detokenize": False, "prompt_logprobs": 0}
    job = {
        "engine": {
            "model": model,
            "dtype": dtype,
            "max_lora_rank": RankFlags().raised_for(adapter).max_lora_rank,
            "enable_tower_connector_lora": needs_tower_flag(adapter),
            "max_model_len": max(map(len, sequences)) + 1,
            "max_num_seqs": 16,
            "max_num_batched_tokens": 1024,  # bounds the logits of the prompts
            "enforce_eager": True,
        },
        "adapters": {_NAME: str(path.absolute())},
        "requests": [
            {"prompt": {"prompt_token_ids": tokens}, "adapter": name, "sampling": sampling}
            for name in (None, _NAME)
            for tokens in sequences
        ],
    }
    result = serving.serve("vllm", job, mode)
    if result["moelora_layers"] < result["moe_layers"]:
        raise SetupError("vLLM ran without moelora. If VLLM_PLUGINS is set, add moelora to it.")
    if refusal := next((output["error"] for output in result["outputs"] if output["error"]), None):
        raise AdapterError(refusal.removeprefix("moelora ").replace(f" {_NAME!r}", "", 1))
    steps = [dict(step) for output in result["outputs"] for step in output["prompt_logprobs"]]
    following = [token for tokens in sequences for token in tokens[1:]] * 2
    return [step[token] for step, token in zip(steps, following, strict=True)]
