"""Less Python around each step of Model Runner V2, where small batches wait for the CPU."""

import functools
import weakref
from typing import Any

import numpy as np

from moelora_patches.patching import HostMethod

_MANY_TOKENS = 128


def _skipping_idle_lora(runner: Any) -> HostMethod:
    """The runner's `execute_model`. It takes no LoRA step while no request has an adapter."""
    host_execute, config = type(runner).execute_model, runner.lora_config
    # A cycle would keep the model on the GPU until the next garbage collection.
    find_runner = weakref.ref(runner)

    def execute_model(scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        runner: Any = find_runner()
        step, dummy_run = scheduler_output, options.get("dummy_run")
        has_lora = dummy_run or runner.lora_state.lora_requests or step.scheduled_encoder_inputs
        for request in step.scheduled_new_reqs:
            has_lora = has_lora or request.lora_request
        if not has_lora and runner.lora_manager._adapter_manager.is_idle:
            runner.lora_config = None
        try:
            return host_execute(runner, step, *arguments, **options)
        finally:
            runner.lora_config = config

    return execute_model


def decorate_load(host_load: HostMethod) -> HostMethod:
    """Reaches the runner without importing it into processes that have none."""

    @functools.wraps(host_load)
    def load_lora_model(runner: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(runner, "lora_state"):
            runner.execute_model = _skipping_idle_lora(runner)
        return host_load(runner, *arguments, **options)

    return load_lora_model


def decorate_inputs(host_inputs: HostMethod) -> HostMethod:
    """Decoding gives the same batch for many steps, and each call into numpy is slow when cold."""
    last: tuple[object, Any] = (None, None)  # the inputs, and what they gave

    def compute(state: Any, ids: Any, places: Any, counts: np.ndarray, *rest: Any) -> Any:
        if sum(counts.tolist()) < _MANY_TOKENS:
            return host_inputs(state, ids, places, counts, *rest)
        # The host makes a numpy object for each token, which is slow to compare and to read.
        sampled, by_request, requests = host_inputs(state, ids, places, np.ones_like(counts), *rest)
        return sampled, tuple(np.repeat(by_request, counts).tolist()), requests

    @functools.wraps(host_inputs)
    def make_lora_inputs(state: Any, ids: list[str], *arrays: np.ndarray) -> Any:
        nonlocal last
        # An id stands for one version of an adapter, so these decide the result.
        inputs = (state, *ids, *map(np.ndarray.tobytes, (state.lora_ids, *arrays)))
        if inputs != last[0]:
            last = inputs, compute(state, ids, *arrays)
        return last[1]

    return make_lora_inputs
