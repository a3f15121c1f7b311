"""With LoRA on a tower, the images and audio that one step encodes are all of one adapter.

vLLM gives a tower one adapter for each row of the whole step, but runs it once for each modality
and shape. Each run starts at the first row again, and so would take another request's adapter.
"""

import functools
from typing import Any

from moelora_patches.patching import HostMethod


def decorate_scheduling(host_schedule: HostMethod) -> HostMethod:
    @functools.wraps(host_schedule)
    def try_schedule_encoder_inputs(
        scheduler: Any,
        request: Any,
        num_computed_tokens: int,
        num_new_tokens: int,
        encoder_compute_budget: int,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        def schedule(budget: int) -> Any:
            tokens = num_computed_tokens, num_new_tokens
            return host_schedule(scheduler, request, *tokens, budget, *arguments, **options)

        if not (scheduler.lora_config and scheduler.lora_config.enable_tower_connector_lora):
            return schedule(encoder_compute_budget)
        adapter = request.lora_request.lora_int_id if request.lora_request else 0
        if (
            encoder_compute_budget == scheduler.max_num_encoder_input_tokens
        ):  # the step has none yet
            scheduler._moelora_encoder_adapter = adapter
        if adapter == scheduler._moelora_encoder_adapter:
            return schedule(encoder_compute_budget)
        inputs, tokens, _, *others = schedule(0)  # only the text before them, as when it is spent
        return inputs, tokens, encoder_compute_budget, *others

    return try_schedule_encoder_inputs
