"""Where the runners compute a prompt's logprobs. Importing this changes nothing.

From 0.35 on, vLLM refuses those requests if the head can take LoRA, so there is nothing to patch.
"""

import functools
import sys
from typing import Any

from moelora_patches.patching import HostMethod, Patches, PatchTarget, require
from moelora_patches.vllm.versions.release import present, replace_present
from moelora_plugin import compat

_WORKER = "vllm.v1.worker"
_ON_GPU = f"{_WORKER}.gpu.sample.prompt_logprob:PromptLogprobsWorker"
_ON_CPU = f"{_WORKER}.cpu.logprob:CPUPromptLogprobsWorker"
_ROWS = ("logits_fn", "hidden_states")

_LOAD_MODEL = PatchTarget(
    f"{_WORKER}.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model", before="0.35"
)
TARGETS = (
    _LOAD_MODEL,
    PatchTarget("vllm.lora.layers:LogitsProcessorWithLoRA._get_logits", before="0.35"),
    PatchTarget("vllm.config.lora:LoRAConfig.validate_prompt_logprobs", since="0.35"),
)

# Checked and patched once a runner has imported them: the front end must not import a runner.
_FIRST_RUNNER = PatchTarget(
    f"{_WORKER}.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict",
    ("hidden_states",),
    before="0.34",
)
_RUNNER_TARGETS = (
    _FIRST_RUNNER,
    PatchTarget(f"{_ON_GPU}.compute_prompt_logprobs", _ROWS, before="0.35"),
    PatchTarget(f"{_ON_GPU}.compute_prompt_token_id_logprobs", _ROWS, since="0.31", before="0.35"),
    PatchTarget(f"{_ON_CPU}.compute_prompt_logprobs", _ROWS, since="0.34", before="0.35"),
    PatchTarget(f"{_ON_CPU}.compute_prompt_token_id_logprobs", _ROWS, since="0.34", before="0.35"),
)


def patch(patches: Patches) -> None:
    waiting = present(_RUNNER_TARGETS)

    def decorate_load(host_load: HostMethod) -> HostMethod:
        @functools.wraps(host_load)
        def load_lora_model(*arguments: Any, **options: Any) -> Any:
            from moelora_patches.vllm.versions.prompt_head import (
                decorate_first_runner,
                decorate_worker,
            )

            imported = [
                target for target in waiting if target.path.partition(":")[0] in sys.modules
            ]
            require(imported, compat.remedy("vllm"))
            for target in imported:
                is_first = target is _FIRST_RUNNER
                patches.replace(target, decorate_first_runner if is_first else decorate_worker)
                waiting.remove(target)
            return host_load(*arguments, **options)

        return load_lora_model

    replace_present(patches, {_LOAD_MODEL: decorate_load})
