"""The engine's logprob for each token of the prompts, without and with an adapter."""

from dataclasses import dataclass
from pathlib import Path

import torch

from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.commands.verify import through_sglang, through_vllm
from moelora_plugin.settings import CpuMode

_HOSTS = {"vllm": through_vllm, "sglang": through_sglang}


@dataclass(frozen=True)
class Scores:
    """[tokens]: the logprob of every token but each prompt's first."""

    base: torch.Tensor
    adapted: torch.Tensor


def longest_prompt(host: str, positions: int) -> int:
    return positions - _HOSTS[host].SPARE_POSITIONS


def engine_scores(
    host: str,
    model: str,
    path: Path,
    adapter: Adapter,
    sequences: list[list[int]],
    dtype: str,
    mode: CpuMode,
) -> Scores:
    logprobs = _HOSTS[host].score(model, path, adapter, sequences, dtype, mode)
    return Scores(*torch.tensor(logprobs).chunk(2))
