"""Load adapters for the manager, and keep those that the gate has let requests through for."""

import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from vllm import envs
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from moelora_patches.vllm.dense import host_heads, host_weights, undeclared_embeddings
from moelora_patches.vllm.manager import Manager, PooledAdapter, logger
from moelora_patches.vllm.running_model import RunningModel
from moelora_plugin.adapters.files import SavedAdapter, locate, read_saved
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.packing import pack
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.errors import AdapterError, AdapterNotFoundError


def _read(request: LoRARequest) -> SavedAdapter:
    if isinstance(request, _TensorLoRARequest):
        return SavedAdapter(request._peft_config, request._lora_tensors)
    path = request.lora_path
    try:
        is_on_modelscope = envs.VLLM_USE_MODELSCOPE and not os.path.lexists(path)
        return read_saved(
            Path(get_adapter_absolute_path(path)) if is_on_modelscope else locate(path)
        )
    except AdapterNotFoundError as error:
        # The host's server answers 404 when it finds its own sentence in the message.
        missing = LoRAAdapterNotFoundError(request.lora_name, path)
        missing.message += f". {error}"
        raise missing from error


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


class WorkerManager(LRUCacheWorkerLoRAManager):
    _manager_cls = Manager
    _adapter_manager: Manager

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # What the gate may schedule. The host's cache can evict these, but no step reads a file.
        self._promised: dict[int, PooledAdapter] = {}
        self._next: PooledAdapter | None = None  # what `_load_adapter` returns in place of reading
        self._replaced: PooledAdapter | None = None  # until a load has succeeded on every rank

    def create_lora_manager(self, model: Any, vllm_config: Any) -> Any:
        if embeddings := undeclared_embeddings(model):
            model.embedding_modules = self.embedding_modules = embeddings
        return super().create_lora_manager(model, vllm_config)

    @cached_property
    def _model(self) -> RunningModel:
        return RunningModel(self._adapter_manager)

    def _cached(self) -> dict[int, PooledAdapter]:
        return self._adapter_manager.list_adapters()

    def prepare(self, request: LoRARequest, in_use: Collection[int], is_explicit: bool) -> None:
        """Read and check an adapter unless it is here. Changes nothing that serves."""
        self._next, number = None, request.lora_int_id
        self.promise(in_use)
        self._replaced = self._promised.get(number)
        here = self._cached() if is_explicit else self._promised
        if request.load_inplace or number not in here:
            self._next = self._read_adapter(request)

    def commit(self, request: LoRARequest, is_explicit: bool) -> None:
        """Serve what `prepare` read. A request's adapter that was already here needs nothing."""
        if self._next is not None or is_explicit:
            self.add_adapter(request)

    def discard(self, number: int, was_committed: bool) -> None:
        """After `prepare` or `commit` has failed on any rank."""
        self._next = None
        if was_committed:
            self.remove_adapter(number)
            if self._replaced:
                self._promised[number] = self._replaced

    def promise(self, in_use: Collection[int]) -> list[int]:
        """The adapters that steps may use until the next `prepare`."""
        self._replaced = None
        self._promised = {n: one for n, one in self._promised.items() if n in in_use}
        self._promised.update(self._cached())
        return list(self._promised)

    def add_adapter(self, lora_request: LoRARequest) -> bool:
        added, number = super().add_adapter(lora_request), lora_request.lora_int_id
        if number in self._promised:
            self._promised[number] = self._adapter_manager.get_adapter(number)
        return added

    def _apply_adapters(self, lora_requests: set[LoRARequest]) -> None:
        """Within the model step, where an exception ends the engine."""
        requests = {request.lora_int_id: request for request in lora_requests if request}
        if len(requests) > self._adapter_manager.lora_slots or not self._promised:
            return super()._apply_adapters(lora_requests)
        try:
            for number, request in requests.items():
                self._next = self._promised.get(number)
                if request.load_inplace and self._next:  # the gate has reloaded it, once
                    request = msgspec.structs.replace(request, load_inplace=False)
                self.add_adapter(request)
        finally:
            self._next = None

    def _load_adapter(self, lora_request: LoRARequest) -> PooledAdapter:
        ready, self._next = self._next, None
        return ready or self._read_adapter(lora_request)

    def _read_adapter(self, request: LoRARequest) -> PooledAdapter:
        manager, dtype = self._adapter_manager, self.lora_config.lora_dtype
        saved = _read(request)
        adapter = read_adapter(saved.fields, saved.tensors, self._model)
        check_ranks(adapter, self.lora_config.max_lora_rank, self.lora_config.max_expert_lora_rank)

        rank = max((factors.rank for factors in adapter.dense.values()), default=1)
        pooled = {name: one for name, one in adapter.dense.items() if name in manager.pooled_names}
        others = {name: one for name, one in adapter.dense.items() if name not in pooled}
        weights, heads = host_weights(others, manager, dtype), host_heads(adapter.heads)
        loaded = PooledAdapter(request.lora_int_id, rank, weights, modules_to_save=heads)
        try:
            manager._validate_classification_head_lora(loaded)
        except ValueError as error:
            raise AdapterError(f"{error} Serve the model that it was trained on.") from error
        if adapter.experts or pooled:
            is_on_gpu = self.device.type == "cuda"
            loaded.packed = pack(
                adapter.experts, manager.shards, dtype, dense=pooled, pin_memory=is_on_gpu
            )
            self._admit(loaded.id, loaded.packed.nbytes)
        _warn(request.lora_name, adapter)
        return loaded

    def _admit(self, number: int, size: int) -> None:
        """The scheduler counts adapters, not bytes, so any `max_loras` of them must fit."""
        manager = self._adapter_manager
        assert manager.pool is not None
        others = [
            packed.nbytes
            for other, adapter in (self._promised | self._cached()).items()
            if other != number and (packed := getattr(adapter, "packed", None))
        ]
        company = sum(sorted(others, reverse=True)[: manager.lora_slots - 1])
        if size + company > manager.pool.arena.nbytes:
            raise AdapterError(
                f"The adapter needs {size:,} bytes, and those that can share a "
                f"batch with it {company:,}, but the pool has {manager.pool.arena.nbytes:,}. "
                "Raise MOELORA_POOL_GB, lower --max-loras or unload another adapter."
            )
