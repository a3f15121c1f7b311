"""A transformers model's logprobs, to hold an engine's against."""

from collections.abc import Sequence
from typing import Any

import torch


@torch.no_grad()
def next_token_logprobs(model: Any, tokens: Sequence[int]) -> torch.Tensor:
    """[tokens, vocabulary], of the token that follows."""
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)
