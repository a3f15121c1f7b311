"""Where moelora attaches to a model runner, as that loads. Importing this changes nothing."""

import functools
import sys
from dataclasses import replace
from typing import Any

from moelora_patches.patching import HostMethod, Patches, PatchTarget, require
from moelora_patches.vllm.versions.release import present, replace_present
from moelora_plugin import compat

_WORKER = "vllm.v1.worker"
_ON_GPU = f"{_WORKER}.gpu.sample.prompt_logprob:PromptLogprobsWorker"
_ON_CPU = f"{_WORKER}.cpu.logprob:CPUPromptLogprobsWorker"
_ROWS = ("logits_fn", "hidden_states")

_MANAGER = PatchTarget(f"{_WORKER}.lora_model_runner_mixin:LRUCacheWorkerLoRAManager")
_LOAD_MODEL = PatchTarget(f"{_WORKER}.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model")
_REFUSAL = PatchTarget("vllm.config.lora:LoRAConfig.validate_prompt_logprobs", since="0.35")

# Checked and patched once a runner has imported them: the front end must not import a runner.
_FIRST_RUNNER = PatchTarget(
    f"{_WORKER}.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict",
    ("hidden_states",),
    before="0.34",
)
_PROMPT_LOGPROBS = (
    _FIRST_RUNNER,
    PatchTarget(f"{_ON_GPU}.compute_prompt_logprobs", _ROWS),
    PatchTarget(f"{_ON_GPU}.compute_prompt_token_id_logprobs", _ROWS, since="0.31"),
    PatchTarget(f"{_ON_CPU}.compute_prompt_logprobs", _ROWS, since="0.34"),
    PatchTarget(f"{_ON_CPU}.compute_prompt_token_id_logprobs", _ROWS, since="0.34"),
)

TARGETS = (
    *(_MANAGER, _LOAD_MODEL, _REFUSAL),
    *(replace(target, is_source_only=True) for target in _PROMPT_LOGPROBS),
    PatchTarget("vllm.lora.layers:LogitsProcessorWithLoRA"),
    PatchTarget("vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead"),
    PatchTarget(
        "vllm.model_executor.layers.logits_processor:LogitsProcessor._get_logits",
        ("hidden_states", "lm_head"),
    ),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm.worker import other_patches, prompt_logprobs
    from moelora_patches.vllm.worker.worker_manager import WorkerManager

    waiting = present(_PROMPT_LOGPROBS)

    def patch_imported() -> None:
        imported = [one for one in waiting if one.path.partition(":")[0] in sys.modules]
        require(imported, compat.remedy("vllm"))
        for target in imported:
            is_first = target is _FIRST_RUNNER
            ours = prompt_logprobs
            patches.replace(
                target, ours.decorate_first_runner if is_first else ours.decorate_worker
            )
            waiting.remove(target)

    def decorate_load(host_load: HostMethod) -> HostMethod:
        @functools.wraps(host_load)
        def load_lora_model(*arguments: Any, **options: Any) -> Any:
            # Only now, since Unsloth puts its own there, before or after the plugin has loaded.
            other_patches.require_known("LoRA manager", getattr(*_MANAGER.locate()))
            patches.replace(_MANAGER, lambda _: WorkerManager)
            patch_imported()
            return host_load(*arguments, **options)

        return load_lora_model

    # The host refuses prompt logprobs for the sake of its own head, which we never use.
    replace_present(patches, {_LOAD_MODEL: decorate_load, _REFUSAL: lambda _: lambda *_: None})
