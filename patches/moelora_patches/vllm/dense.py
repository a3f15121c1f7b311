"""Read the part of an adapter that the host's own dense LoRA layers serve."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.utils import is_base_embedding_weights

from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.adapters.reading import PEFT_PREFIX
from moelora_plugin.errors import AdapterError

_FACTOR_KEY = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))"
)


def split_dense(
    tensors: Mapping[str, torch.Tensor],
) -> tuple[dict[str, dict[str, torch.Tensor]], dict[str, torch.Tensor]]:
    """Each module's A and B, and the tensors that are neither, such as a classifier head."""
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    whole = {}
    for key, tensor in tensors.items():
        if match := _FACTOR_KEY.fullmatch(key.removeprefix(PEFT_PREFIX)):
            modules[match["module"]][match["linear"] or match["table"]] = tensor.detach()
        elif not is_base_embedding_weights(key):  # PEFT saves these copies beside embedding LoRA
            whole[key] = tensor
    return modules, whole


def dense_weights(
    saved: str,
    sides: Mapping[str, torch.Tensor],
    config: PeftConfig,
    max_rank: int,
    dtype: torch.dtype,
) -> LoRALayerWeights:
    a, b = sides.get("A"), sides.get("B")
    if a is None or b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
        raise AdapterError(f"{saved!r} lacks a matching lora_A and lora_B. Save the adapter again.")
    rank = len(a)
    scale = config.scale(saved, rank)
    if rank > max_rank:
        raise AdapterError(
            f"{saved!r} has rank {rank}, above max_lora_rank={max_rank}. "
            "Restart with a higher --max-lora-rank."
        )
    # Copies, since the tensors of a tensor request still belong to its caller.
    a, b = a.to("cpu", dtype, copy=True), (b.float() * scale).to("cpu", dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise AdapterError(
            f"{saved!r} has values that are not finite in {dtype}. "
            "Serve in bfloat16, or use a checkpoint from before the training diverged."
        )
    return LoRALayerWeights(saved, rank, rank, a, b, scaling=1)
