"""LoRA on the head, for the logprobs of a prompt.

The host's head has one adapter for each sampled row. Given a prompt's rows, it would apply the
adapters of other requests.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA

from moelora_patches.patching import HostMethod

_Logits = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _ByRow:
    """Takes the place of the head's Punica wrapper."""

    row_slots: torch.Tensor
    slots: list[int]  # of the batch's adapters that may have weights for the head

    def add_lora_logits(
        self, logits: torch.Tensor, rows: torch.Tensor, a: Any, b: Any, scale: float
    ) -> torch.Tensor:
        """A is [slots, 1, rank, hidden], and B [slots, 1, vocabulary, rank]."""
        for slot in self.slots:
            is_own = (self.row_slots == slot)[:, None]
            low = torch.where(is_own, rows.float() @ a[slot, 0].float().T, 0).to(logits.dtype)
            logits[:, : b.shape[2]].addmm_(low, b[slot, 0].to(logits.dtype).T, alpha=scale)
        return logits


def _following_tokens(compute_logits: Any, step: torch.Tensor) -> _Logits:
    """A model's `compute_logits`, for slices of `step`, which has a row for each token."""
    manager = getattr(compute_logits.__self__, "lora_manager", None)
    if manager is None:
        return compute_logits

    def logits_of(rows: torch.Tensor) -> torch.Tensor:
        tokens = manager.token_slots
        start = (rows.storage_offset() - step.storage_offset()) // step.stride(0)
        adapters = [number for number in tokens.adapters if manager.get_adapter(number).loras]
        by_row = _ByRow(
            tokens.slots[start : start + len(rows)],
            [manager.lora_index_to_id.index(number) for number in adapters],
        )
        heads = {
            layer: layer.punica_wrapper
            for layer in manager.modules.values()
            if isinstance(layer, LogitsProcessorWithLoRA)
        }
        try:
            for head in heads:
                head.punica_wrapper = by_row
            return compute_logits(rows)
        finally:
            for head, wrapper in heads.items():
                head.punica_wrapper = wrapper

    return logits_of


def decorate_worker(host_compute: HostMethod) -> HostMethod:
    @functools.wraps(host_compute)
    def compute(worker: Any, logits_fn: Any, hidden_states: torch.Tensor, *rest: Any) -> Any:
        logits_fn = _following_tokens(logits_fn, hidden_states)
        return host_compute(worker, logits_fn, hidden_states, *rest)

    return compute


def decorate_first_runner(host_compute: HostMethod) -> HostMethod:
    @functools.wraps(host_compute)
    def compute(runner: Any, hidden_states: torch.Tensor, *rest: Any) -> Any:
        if not runner.num_prompt_logprobs:
            return host_compute(runner, hidden_states, *rest)
        model = runner.model
        model.compute_logits = _following_tokens(model.compute_logits, hidden_states)
        try:
            return host_compute(runner, hidden_states, *rest)
        finally:
            del model.compute_logits

    return compute
