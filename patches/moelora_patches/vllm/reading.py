"""From a source to this worker's shard of the adapter, in host memory. Runs on any thread."""

import hashlib
import os
import platform
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from vllm import envs, exceptions
from vllm.lora.utils import get_adapter_absolute_path

from moelora_patches.vllm.dense import host_heads, host_weights
from moelora_patches.vllm.manager import Manager, PooledAdapter, logger
from moelora_patches.vllm.release import since
from moelora_patches.vllm.running_model import RunningModel
from moelora_plugin.adapters.files import SavedAdapter, locate, read_saved
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.packing import pack
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.errors import AdapterError, AdapterNotFoundError
from moelora_plugin.residency.loader import beside_steps
from moelora_plugin.residency.orders import Shard, Source
from moelora_plugin.residency.parcel import NO_FILE, unpack


def _find(path: str) -> Path:
    if path.startswith(NO_FILE):
        raise AdapterNotFoundError("It came from memory, and has been removed. Load it again.")
    is_on_modelscope = envs.VLLM_USE_MODELSCOPE and not os.path.lexists(path)
    return Path(get_adapter_absolute_path(path)) if is_on_modelscope else locate(path)


def _not_found(source: Source, cause: Exception) -> Exception:
    """The host's server answers 404 when it finds its own sentence in the message."""
    if not since("0.18"):
        return AdapterNotFoundError(f"No adapter found for {source.path}. {cause}")
    missing = exceptions.LoRAAdapterNotFoundError(source.name, source.path)
    missing.message += f". {cause}"
    return missing


def _warn(name: str, adapter: Adapter) -> None:
    for sentence in adapter.findings.warnings:
        logger.warning("Adapter %r: %s", name, sentence)
    if adapter.excluded:
        logger.warning(
            "Adapter %r: the weights of %d modules are not applied, because this engine's "
            "LoRA flags (--lora-target-modules, --enable-lora-embedding-modules, "
            "--enable-tower-connector-lora) or the model leave them out: %r",
            name,
            len(adapter.excluded),
            sorted(adapter.excluded),
        )


def _describe(loaded: PooledAdapter, heads: dict[str, Any], stamp: int) -> Shard:
    tensors = {f"{name}.A": one.lora_a for name, one in loaded.loras.items()}
    tensors |= {f"{name}.B": one.lora_b for name, one in loaded.loras.items()}
    tensors |= {f"{name}.weight": one.weight for name, one in heads.items()}
    tensors |= {f"{name}.bias": one.bias for name, one in heads.items() if one.bias is not None}
    digest = hashlib.sha256(loaded.packed.digest if loaded.packed else b"")
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, *tensor.shape)).encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    pooled = loaded.packed.nbytes if loaded.packed else 0
    held = pooled + sum(one.nbytes for one in tensors.values())
    return Shard(pooled, held, digest.digest(), platform.node(), stamp)


@dataclass(frozen=True)
class _SleepingModel:
    """Its weights are not there to compare with."""

    model: RunningModel

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def has_embedding(self, saved: str, weight: torch.Tensor) -> None:
        return None


class Reader:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    @cached_property
    def _model(self) -> RunningModel:
        return RunningModel(self._manager)

    def read(
        self, source: Source, parcel: torch.Tensor | None = None, is_asleep: bool = False
    ) -> PooledAdapter:
        """The caller gives it its id."""
        try:
            if isinstance(source.tensors, SavedAdapter):
                return self._convert(source.name, source.tensors, is_asleep)
            found = _find(source.path) if parcel is None else parcel  # perhaps a long download
            with beside_steps():
                saved = read_saved(found) if isinstance(found, Path) else unpack(found)
                loaded = self._convert(source.name, saved, is_asleep)
                del saved  # freeing thousands of tensors is work too
            return loaded
        except AdapterNotFoundError as error:
            raise _not_found(source, error) from error

    def _convert(self, name: str, saved: SavedAdapter, is_asleep: bool) -> PooledAdapter:
        manager, config = self._manager, self._manager.lora_config
        model: Any = _SleepingModel(self._model) if is_asleep else self._model
        adapter, dtype = read_adapter(saved.fields, saved.tensors, model), config.lora_dtype
        check_ranks(adapter, config.max_lora_rank, manager.max_expert_rank)

        rank = max((factors.rank for factors in adapter.dense.values()), default=1)
        pooled = {key: one for key, one in adapter.dense.items() if key in manager.pooled_names}
        others = {key: one for key, one in adapter.dense.items() if key not in pooled}
        loaded = PooledAdapter(1, rank, host_weights(others, manager, dtype))
        loaded.linear_names = frozenset(pooled)
        heads = loaded.modules_to_save = host_heads(adapter.heads) if adapter.heads else {}
        try:
            if since("0.33"):
                manager._validate_classification_head_lora(loaded)
        except ValueError as error:
            raise AdapterError(f"{error} Serve the model that it was trained on.") from error
        if adapter.experts or pooled:
            is_on_gpu = manager.device.type == "cuda"
            loaded.packed = pack(
                adapter.experts, manager.shards, dtype, dense=pooled, pin_memory=is_on_gpu
            )
        loaded.shard = _describe(loaded, heads, saved.stamp)
        manager._create_merged_loras_inplace(loaded)
        _warn(name, adapter)
        return loaded
