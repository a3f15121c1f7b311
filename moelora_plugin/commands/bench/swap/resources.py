"""Whether this machine has the memory and the disk that a plan needs."""

import shutil
from pathlib import Path

import torch

from moelora_plugin.adapters import cpu_memory
from moelora_plugin.commands.bench.swap.plan import RANK, Plan, adapter_bytes
from moelora_plugin.errors import SetupError

_GIB = 2**30
_ENGINE_BYTES = 5 * _GIB  # a front end and a core, with their compilers
_GPU_WORK_BYTES = 2 * _GIB  # an engine's context, activations and graphs
_CACHE_BYTES = 1 * _GIB  # what the engines compile
_STOCK_ROUNDING = 1.15  # torch rounds each pinned tensor up to a power of two


def _zipf_files(plan: Plan) -> int:
    return sum(adapter_bytes(plan.zipf_model, rank) for rank in plan.traffic.ranks)


def disk_needed(plan: Plan) -> float:
    """Adapters of one rank share a file, and a shared-outer one is smaller than the standard."""
    return 2 * adapter_bytes(plan.model, RANK) + _zipf_files(plan) + _CACHE_BYTES


def memory_needed(plan: Plan) -> float:
    """Of the larger part, with the files in the page cache."""
    residency = plan.pool_bytes + 8 * adapter_bytes(plan.model, RANK)
    adapters = sum(adapter_bytes(plan.zipf_model, rank) for rank in plan.traffic.adapter_ranks)
    # Stock also keeps the pinned blocks through which it read an adapter of each rank.
    zipf = adapters + _STOCK_ROUNDING * (adapters + _zipf_files(plan))
    return max(residency, zipf) + 2 * _ENGINE_BYTES + disk_needed(plan)


def gpu_memory_needed(plan: Plan) -> int:
    """Of the most engines that are on the card at once."""
    in_turn = [[one] for one in (*plan.stall_setups, plan.residency_setup)]
    pairs = [*(in_turn if plan.peer else [plan.stall_setups]), plan.zipf_setups]
    return max(sum(one.gpu_bytes + _GPU_WORK_BYTES for one in pair) for pair in pairs)


def check(plan: Plan, scratch: Path, device: torch.device) -> None:
    needs = [
        ("CPU memory", memory_needed(plan), cpu_memory.available()),
        (f"disk in {str(scratch)!r}", disk_needed(plan), shutil.disk_usage(scratch).free),
    ]
    if device.type == "cuda":
        needs.append(("GPU memory", gpu_memory_needed(plan), torch.cuda.mem_get_info()[0]))
    for what, needed, free in needs:
        if needed > free:
            raise SetupError(
                f"The level needs about {needed / _GIB:.0f} GiB of {what}, and "
                f"{free / _GIB:.0f} GiB are free. Lower --layers, or --zipf-layers if you set it."
            )
