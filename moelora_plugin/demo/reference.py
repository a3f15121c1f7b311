"""What transformers and PEFT make of a sequence, to hold an engine's answer against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moelora_plugin.commands.scoring import next_token_logprobs


@dataclass(frozen=True)
class Reference:
    logprobs: torch.Tensor  # [tokens, vocabulary], of the token that follows
    # [tokens]: the least lead, over the layers, of the last expert chosen on the next best.
    # Where it is near zero, rounding alone sends the token to another expert.
    router_margins: torch.Tensor

    def distance(self, reported: Sequence[Mapping[int, float]]) -> float:
        """The largest difference from `reported`, the logprobs of the last tokens. Keeps NaN."""
        rows = self.logprobs[-len(reported) - 1 : -1]
        differences = [
            row[list(entries)] - torch.tensor(list(entries.values()))
            for row, entries in zip(rows, reported, strict=True)
        ]
        return float(torch.cat(differences).abs().max())


@torch.no_grad()
def score(model: Any, tokens: Sequence[int]) -> Reference:
    top_k = model.config.get_text_config().num_experts_per_tok
    margins = [torch.full((len(tokens),), torch.inf)]  # all that a model with no router has

    def record_margin(router: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        # Routers also return their choices and weights, in an order that varies. Llama 4's
        # weights are as wide as its logits, and come before them.
        logits = max(reversed(outputs), key=lambda output: output.shape[-1])
        best = logits.topk(top_k + 1).values
        margins.append(best[:, -2] - best[:, -1])

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(record_margin) for router in routers]
    try:
        logprobs = next_token_logprobs(model, tokens)
    finally:
        for hook in hooks:
            hook.remove()
    return Reference(logprobs, torch.stack(margins).amin(0))
