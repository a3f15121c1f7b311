"""vLLM's Model Runner V1 for CPUs, without its C++ ops. For releases before 0.34."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from moelora_patches.vllm.cpu.ops.batch_ops import compute_slot_mapping_cpu
from moelora_patches.vllm.versions import features


class FirstRunner(CPUModelRunner):
    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        super().__init__(config, device)
        if features.MAPS_CACHE_SLOTS_IN_TRITON:
            BlockTable.compute_slot_mapping = _map_slots


def _map_slots(blocks: BlockTable, count: int, starts: Tensor, positions: Tensor) -> None:
    table, slots = blocks.block_table.gpu, blocks.slot_mapping.gpu
    compute_slot_mapping_cpu(
        table, slots, torch.arange(count), starts, positions, blocks.block_size, True, PAD_SLOT_ID
    )
