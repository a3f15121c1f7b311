"""SGLang's CUDA graphs for prefill, which hold the model's body and leave the head outside."""

import functools
from typing import Any

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.worker.manager import Manager


def decorate_body(host_body: HostMethod) -> HostMethod:
    """The host runs this to warm up and to capture, never to serve."""

    @functools.wraps(host_body)
    def run_forward(graphs: Any, forward_batch: Any, num_tokens: int) -> Any:
        if not isinstance(manager := graphs.model_runner.lora_manager, Manager):
            return host_body(graphs, forward_batch, num_tokens)
        with manager.checks.capturing_prefill(forward_batch, num_tokens):
            return host_body(graphs, forward_batch, num_tokens)

    return run_forward


def decorate_replay(host_replay: HostMethod) -> HostMethod:
    @functools.wraps(host_replay)
    def execute(graphs: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(manager := graphs.model_runner.lora_manager, Manager):
            return host_replay(graphs, *arguments, **options)
        with manager.checks.replaying_prefill():
            return host_replay(graphs, *arguments, **options)

    return execute
