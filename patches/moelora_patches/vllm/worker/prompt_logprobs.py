"""Tell the head which of the batch's tokens its rows are, while a runner scores a prompt."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.layers.head import rows_from_token

_Logits = Callable[[torch.Tensor], torch.Tensor]


def _logits_of(compute_logits: _Logits, step: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """For slices of `step`, which has a row for each token. Any other rows start at token -1."""
    is_slice = rows.untyped_storage().data_ptr() == step.untyped_storage().data_ptr()
    first = int(rows.storage_offset() - step.storage_offset()) // step.stride(0)
    with rows_from_token(first if is_slice else -1):
        return compute_logits(rows)


def decorate_worker(host_compute: HostMethod) -> HostMethod:
    @functools.wraps(host_compute)
    def compute(worker: Any, logits_fn: Any, hidden_states: torch.Tensor, *rest: Any) -> Any:
        logits_fn = functools.partial(_logits_of, logits_fn, hidden_states)
        return host_compute(worker, logits_fn, hidden_states, *rest)

    return compute


def decorate_first_runner(host_compute: HostMethod) -> HostMethod:
    @functools.wraps(host_compute)
    def compute(runner: Any, hidden_states: torch.Tensor, *rest: Any) -> Any:
        if not runner.num_prompt_logprobs:
            return host_compute(runner, hidden_states, *rest)
        model = runner.model
        usual = model.compute_logits  # verl sets its own on the model
        model.compute_logits = functools.partial(_logits_of, usual, hidden_states)
        try:
            return host_compute(runner, hidden_states, *rest)
        finally:
            model.compute_logits = usual

    return compute
