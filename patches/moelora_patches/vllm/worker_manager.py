"""Load adapters for the manager. Every tensor is applied, or named in an error or a warning."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from moelora_patches.vllm.dense import dense_weights, split_dense
from moelora_patches.vllm.manager import Manager, PooledAdapter, logger
from moelora_patches.vllm.names import ModelNames, Unserved
from moelora_plugin.adapters.canonical import CanonicalAdapter
from moelora_plugin.adapters.files import read_config, read_tensors
from moelora_plugin.adapters.packing import PackedAdapter, pack
from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.adapters.reading import check_ranks, read_layer, split_tensors
from moelora_plugin.errors import AdapterError

Tensors = Mapping[str, torch.Tensor]


def _read(request: LoRARequest) -> tuple[Mapping[str, Any], Tensors]:
    if isinstance(request, _TensorLoRARequest):
        return request._peft_config, request._lora_tensors
    folder = Path(get_adapter_absolute_path(request.lora_path))
    try:
        return read_config(folder), read_tensors(folder)
    except FileNotFoundError as error:
        raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path) from error


def _served_twice(saved: str, name: str) -> AdapterError:
    return AdapterError(f"{saved!r} is a second set of weights for {name!r}. Remove one.")


class WorkerManager(LRUCacheWorkerLoRAManager):
    _manager_cls = Manager
    _adapter_manager: Manager

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Outlives eviction from the host's cache, since a request can bring an adapter back.
        self._admitted_bytes: dict[int, int] = {}

    @cached_property
    def _names(self) -> ModelNames:
        return ModelNames(self._adapter_manager)

    def _load_adapter(self, lora_request: LoRARequest) -> PooledAdapter:
        fields, tensors = _read(lora_request)
        config, split = PeftConfig(fields), split_tensors(tensors)
        modules, whole = split_dense(split.others)
        if not (split.experts or modules or whole):
            raise AdapterError("The adapter holds no weights. Save it again from the trainer.")

        adapter = self._load_whole_modules(lora_request.lora_int_id, config, whole)
        excluded: list[str] = []
        adapter.loras.update(self._read_dense(modules, config, excluded))
        self._adapter_manager._validate_classification_head_lora(adapter)
        if canonical := self._read_experts(split.experts, config, excluded):
            shards, dtype = self._adapter_manager.shards, self.lora_config.lora_dtype
            adapter.experts = pack(canonical, shards, dtype, pin_memory=self.device.type == "cuda")
            self._admit(adapter.id, adapter.experts)
        if excluded:
            logger.warning(
                "Adapter %r: the weights of %d modules are not applied, because this engine's "
                "LoRA flags (--lora-target-modules, --enable-lora-embedding-modules, "
                "--enable-tower-connector-lora) or the model leave them out: %r",
                lora_request.lora_name,
                len(excluded),
                sorted(excluded),
            )
        return adapter

    def _load_whole_modules(
        self, lora_id: int, config: PeftConfig, whole: Tensors
    ) -> PooledAdapter:
        """The host judges the config's features, and reads classifier heads."""
        helper = PEFTHelper.from_dict({"target_modules": [], **config.fields})
        # Ranks are checked on the tensors instead, where a fused gate_up has a limit of its own.
        dataclasses.replace(helper, r=1, rank_pattern={}).validate_legal(self.lora_config)
        heads = helper.modules_to_save or ()
        for key in whole:
            if key.rpartition(".")[0].rpartition(".")[2] not in heads:
                raise AdapterError(
                    f"{key!r} is neither a LoRA factor nor a classifier head. "
                    "moelora serves plain LoRA; merge other changes into the base model."
                )
        return PooledAdapter.from_lora_tensors(lora_id, dict(whole), helper, device="cpu")

    def _read_dense(
        self, modules: Mapping[str, Tensors], config: PeftConfig, excluded: list[str]
    ) -> dict[str, Any]:
        loras: dict[str, Any] = {}
        for saved, sides in modules.items():
            name = self._names.dense_module(saved)
            if name is Unserved.EXCLUDED:
                excluded.append(saved)
            elif isinstance(name, str):
                if name in loras:
                    raise _served_twice(saved, name)
                limit, dtype = self.lora_config.max_lora_rank, self.lora_config.lora_dtype
                loras[name] = dense_weights(saved, sides, config, limit, dtype)
        return loras

    def _read_experts(
        self, blocks: Mapping[str, Tensors], config: PeftConfig, excluded: list[str]
    ) -> CanonicalAdapter:
        manager, canonical = self._adapter_manager, CanonicalAdapter()
        for block, tensors in blocks.items():
            name = self._names.expert_layer(block)
            if name is Unserved.EXCLUDED:
                excluded.append(f"{block}.experts")
            elif isinstance(name, str):
                if name in canonical:
                    raise _served_twice(block, name)
                geometry = manager.expert_layers[name].geometry
                canonical[name] = read_layer(block, tensors, geometry, config)
                check_ranks(canonical[name], manager.rank_limits, manager.rank_flag)
        return canonical

    def _admit(self, lora_id: int, experts: PackedAdapter) -> None:
        """The scheduler counts adapters, not bytes, so any `max_loras` of them must fit."""
        manager = self._adapter_manager
        assert manager.pool is not None
        others = [size for other, size in self._admitted_bytes.items() if other != lora_id]
        company = sum(sorted(others, reverse=True)[: manager.lora_slots - 1])
        if experts.nbytes + company > manager.pool.arena.nbytes:
            raise AdapterError(
                f"The adapter's experts need {experts.nbytes:,} bytes, and those that can share a "
                f"batch with it {company:,}, but the pool has {manager.pool.arena.nbytes:,}. "
                "Raise MOELORA_POOL_GB, lower --max-loras or unload another adapter."
            )
        self._admitted_bytes[lora_id] = experts.nbytes

    def remove_adapter(self, adapter_id: int) -> bool:
        self._admitted_bytes.pop(adapter_id, None)
        return super().remove_adapter(adapter_id)

    def remove_all_adapters(self) -> None:
        self._admitted_bytes.clear()
        super().remove_all_adapters()
