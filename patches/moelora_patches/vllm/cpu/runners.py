"""Which of vLLM's model runners serves each mode, and how it warms up."""

from typing import Any

import torch
from vllm.config import VllmConfig

from moelora_patches.vllm.versions import features
from moelora_plugin.settings import CpuMode, cpu_mode


def make_runner(config: VllmConfig, device: torch.device) -> Any:
    if _is_first_generation(config):
        from moelora_patches.vllm.cpu.first_runner import FirstRunner

        return FirstRunner(config, device)
    if cpu_mode() is CpuMode.TORCH:
        from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

        return StandaloneCPUModelRunner(config, device)
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner

    return CPUModelRunner(config, device)


def warm_up(runner: Any, config: VllmConfig) -> None:
    """One short step with the warm-up adapters, so that a model we cannot run fails at start."""
    tokens = min(config.scheduler_config.max_num_seqs, 2)
    if not _is_first_generation(config):
        runner._dummy_run(tokens, skip_attn=True, is_profile=True)
    elif features.FIRST_RUNNER_COUNTS_ADAPTERS:
        adapters = config.lora_config.max_loras if config.lora_config else 0
        runner._dummy_run(tokens, is_profile=True, num_active_loras=adapters)
    else:
        runner._dummy_run(tokens, is_profile=True, activate_lora=True)


def _is_first_generation(config: VllmConfig) -> bool:
    """Whether it is Model Runner V1."""
    return features.HAS_FIRST_CPU_RUNNER and not getattr(config, "use_v2_model_runner", False)
