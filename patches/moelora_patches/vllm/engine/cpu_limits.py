"""The limits of CPU memory for adapters: bytes always, and a count only if the user gave one."""

import functools
import sys
from typing import Any

from moelora_patches.patching import HostMethod
from moelora_plugin import settings
from moelora_plugin.adapters import cpu_memory


def decorate_create_config(host_create: HostMethod) -> HostMethod:
    """Notes what the host's config forgets. It takes --max-loras for a missing --max-cpu-loras,
    and each data-parallel engine of a model with no experts takes itself for the only one."""

    @functools.wraps(host_create)
    def create_engine_config(engine_args: Any, *arguments: Any, **options: Any) -> Any:
        config = host_create(engine_args, *arguments, **options)
        if lora := config.lora_config:
            lora._moelora_has_count = (engine_args.max_cpu_loras or 0) > 0
            lora._moelora_local_engines = config.parallel_config.data_parallel_size_local
        return config

    return create_engine_config


def _has_count(config: Any) -> bool:
    return config.max_cpu_loras > config.max_loras or getattr(config, "_moelora_has_count", False)


def most_adapters(lora_config: Any) -> int:
    return lora_config.max_cpu_loras if _has_count(lora_config) else sys.maxsize


def most_bytes(vllm_config: Any) -> int:
    """For each worker. With no count the cache does fill up, so it gets less."""
    parallel, lora = vllm_config.parallel_config, vllm_config.lora_config
    engines = max(1, parallel.data_parallel_size_local, getattr(lora, "_moelora_local_engines", 1))
    parts = (2 if _has_count(lora) else 4) * engines * parallel.local_world_size
    return settings.cpu_bytes() or cpu_memory.limit() // parts
