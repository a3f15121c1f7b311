"""One spelling for the calls into vLLM's LoRA code that differ between releases."""

import contextlib
import os
from typing import Any

from vllm import envs
from vllm.lora import layers as stock
from vllm.lora import utils as host_utils
from vllm.model_executor.layers.linear import ColumnParallelLinear

from moelora_patches.vllm.versions.release import since


def gpu_sync_allowed() -> contextlib.AbstractContextManager[None]:
    if not since("0.25"):
        return contextlib.nullcontext()
    from vllm.utils import gpu_sync_debug

    return gpu_sync_debug.gpu_sync_allowed()


def is_batch_invariant() -> bool:
    if since("0.19"):
        return envs.VLLM_BATCH_INVARIANT
    return os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"


def is_targeted(manager: Any, name: str) -> bool:
    """Whether --lora-target-modules lets the module in, be there a LoRA layer for it or not."""
    if not since("0.19"):
        return True
    packing = [manager.packed_modules_mapping] if since("0.20") else []
    return host_utils.is_in_target_modules(name, manager.lora_config.target_modules, *packing)


def renames_only(mapper: Any) -> Any:
    """A model's mapper of weight names, without its rules for stacking weights."""
    if since("0.29"):
        return mapper.get_rename_mapper()
    return mapper.get_unstacked_mapper() if since("0.25") else mapper


def apply_skips_lora(layer: Any) -> bool:
    """Whether the host's `apply` of a linear layer leaves its LoRA to `_apply_lora_to_output`."""
    if since("0.25") or not isinstance(layer, stock.MergedColumnParallelLinearWithLoRA):
        return since("0.20")
    has_own_forward = type(layer.base_layer).forward is not ColumnParallelLinear.forward
    return since("0.20") and has_own_forward and layer.tp_size == 1
