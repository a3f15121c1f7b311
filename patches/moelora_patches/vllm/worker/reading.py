"""From a source to this worker's shard of the adapter, ready for the pool. Runs on any thread."""

import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from vllm import envs, exceptions
from vllm.lora.utils import get_adapter_absolute_path

from moelora_patches.vllm.versions import features
from moelora_patches.vllm.versions.release import installed
from moelora_patches.vllm.worker import other_patches
from moelora_patches.vllm.worker.manager import Manager, PooledAdapter, logger
from moelora_patches.vllm.worker.running_model import RunningModel
from moelora_patches.vllm.worker.stock_weights import host_weights
from moelora_plugin.adapters.canonical import Classifier
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.adapters.shards.classifier_shard import fold_classifiers
from moelora_plugin.adapters.shards.interface import Weights
from moelora_plugin.adapters.shards.packing import PackedAdapter, pack
from moelora_plugin.adapters.shards.staging import has_room, stage
from moelora_plugin.adapters.storage.files import (
    DOWNLOAD_SECONDS,
    SavedAdapter,
    copy_for_serving,
    locate,
)
from moelora_plugin.adapters.storage.timeouts import note_progress
from moelora_plugin.errors import AdapterError, AdapterNotFoundError
from moelora_plugin.pool.loader import beside_steps
from moelora_plugin.scheduling.messages import Shard, Source
from moelora_plugin.scheduling.payload_plans import PayloadPlans
from moelora_plugin.scheduling.tensor_payload import NO_FILE, TensorPayload, header_of, unpack


def _find(path: str, location: str) -> Path:
    if path.startswith(NO_FILE):
        raise AdapterNotFoundError("It came from memory, and has been removed. Load it again.")
    if location and os.path.exists(location):  # a link, or a hub's branch, may have moved on
        return Path(location)
    if envs.VLLM_USE_MODELSCOPE and not os.path.lexists(path):
        note_progress(DOWNLOAD_SECONDS)
        return Path(get_adapter_absolute_path(path))
    return locate(path)


def _not_found(source: Source, cause: Exception) -> Exception:
    """The host's server answers 404 when it finds its own sentence in the message."""
    if not features.HAS_NOT_FOUND_ERROR:
        return AdapterNotFoundError(f"No adapter found for {source.path}. {cause}")
    missing = exceptions.LoRAAdapterNotFoundError(source.name, source.path)
    missing.message += f". {cause}"
    return missing


def _warn(name: str, adapter: Adapter) -> None:
    for sentence in adapter.findings.warnings:
        logger.warning("Adapter %r: %s", name, sentence)
    if adapter.excluded:
        logger.info(
            "Adapter %r has weights for %d modules that this engine never runs, such as a draft "
            "layer's. They cannot change its outputs: %r",
            name,
            len(adapter.excluded),
            sorted(adapter.excluded),
        )


def _describe(loaded: PooledAdapter, saved_digest: bytes) -> Shard:
    tensors = {f"{name}.A": one.lora_a for name, one in loaded.loras.items()}
    tensors |= {f"{name}.B": one.lora_b for name, one in loaded.loras.items()}
    digest = hashlib.sha256(loaded.packed.digest if loaded.packed else b"")
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, *tensor.shape)).encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    pooled = loaded.packed.nbytes if loaded.packed else 0
    held = loaded.packed.cpu_bytes if loaded.packed else 0
    held += sum(one.nbytes for one in tensors.values())
    return Shard(pooled, held, digest.digest(), saved_digest)


class Reader:
    def __init__(self, manager: Manager, has_peers: bool, is_only_reader: bool) -> None:
        """Its peers are other engines that serve the same tokens, or share their KV blocks."""
        self._manager, self._has_peers, self._is_only_reader = manager, has_peers, is_only_reader
        self._model = RunningModel(manager)  # not on a reading thread: a weight sync changes it
        # Where it may stage tensors. Peers must agree on a hash, which a staged adapter lacks.
        self.gpu: torch.device | None = None
        if manager.pool and manager.pool.arena.is_cuda and not has_peers:
            self.gpu = manager.pool.arena.device
        dtype = manager.lora_config.lora_dtype
        self._plans = PayloadPlans(self._model, manager.shards, dtype, self._check_for_plan)

    def read(
        self, source: Source, payload: torch.Tensor | None = None, is_offered: bool = False
    ) -> PooledAdapter:
        """The caller gives it its id."""
        other_patches.check_loading()
        if isinstance(source.tensors, SavedAdapter):
            return self._read_tensors(source.name, source.tensors, is_offered)
        if payload is not None:
            return self._read_payload(source.name, payload)
        try:  # not under the lock of `beside_steps`, since storage may hang
            files = copy_for_serving(source.path, partial(_find, location=source.location))
        except AdapterNotFoundError as error:
            raise _not_found(source, error) from error
        digest = files.digest() if source.is_compared or not self._is_only_reader else b""
        with beside_steps():  # freeing thousands of tensors is work too, so no name holds them
            loaded = self._convert(source.name, files.parse(), digest)
        loaded.shard = replace(loaded.shard, location=str(files.location))
        return loaded

    def _read_tensors(self, name: str, saved: SavedAdapter, is_offered: bool) -> PooledAdapter:
        payload, gpu = TensorPayload(saved.tensors, saved.fields), self.gpu
        if not (is_offered and gpu and payload.device == gpu and has_room(gpu, payload.size)):
            return self._convert(name, saved)
        if planned := self._plans.pack(payload.header, payload.size, gpu, payload.whole):
            return self._hold(name, *planned)
        return self._convert(name, saved, may_stage=True)

    def _read_payload(self, name: str, stream: torch.Tensor) -> PooledAdapter:
        digest = hashlib.sha256(stream.numpy().data).digest() if self._has_peers else b""
        header = header_of(stream)
        with beside_steps():
            if stream.device != self.gpu:
                return self._convert(name, unpack(stream, header), digest)
            if planned := self._plans.pack(header, len(stream), stream.device, lambda: stream):
                return self._hold(name, *planned)
            return self._convert(name, unpack(stream, header), may_stage=True)

    def _check_ranks(self, adapter: Adapter) -> None:
        manager = self._manager
        check_ranks(adapter, manager.lora_config.max_lora_rank, manager.max_expert_rank)

    def _check_for_plan(self, adapter: Adapter) -> None:
        self._check_ranks(adapter)
        if not adapter.linears.keys() <= self._manager.pooled_names:
            raise AdapterError("It has weights for a classifier head, or layers that stay stock.")

    def _take_classifiers(self, adapter: Adapter) -> dict[str, Classifier]:
        """Their factors leave `adapter.linears`."""
        manager, layers = self._manager, self._manager.classifiers
        if names := sorted({key.partition(".")[0] for key in adapter.heads} - layers.keys()):
            cause = "which this model lacks. Serve the model that it was trained on"
            if not features.SWAPS_CLASSIFIER_HEADS:
                cause = f"which vLLM {installed()} cannot swap. Install 0.33 or later"
            raise AdapterError(f"The adapter has the classifier head {names!r}, {cause}.")
        factors = {name: adapter.linears.pop(name) for name in layers if name in adapter.linears}
        heads = fold_classifiers(adapter.heads, factors, manager.lora_config.lora_dtype)
        for name, head in heads.items():
            layers[name].check(name, head, manager._pooling_task)
        return heads

    def _pack(self, weights: Weights, may_stage: bool) -> PackedAdapter:
        manager, dtype = self._manager, self._manager.lora_config.lora_dtype
        if self.gpu and may_stage and (staged := stage(weights, manager.shards, dtype, self.gpu)):
            return staged
        pins = manager.device.type == "cuda"
        return pack(
            weights.experts,
            manager.shards,
            dtype,
            linears=weights.linears,
            classifiers=weights.classifiers,
            pin_memory=pins,
        )

    def _convert(
        self, name: str, saved: SavedAdapter, digest: bytes = b"", may_stage: bool = False
    ) -> PooledAdapter:
        """`may_stage` is for tensors on the GPU that are read only once: it gives no true hash."""
        manager = self._manager
        adapter = read_adapter(saved.fields, saved.tensors, self._model)
        self._check_ranks(adapter)
        self._model.check_norms(adapter, manager.lora_config.lora_dtype)
        heads = self._take_classifiers(adapter)
        pooled = {key: one for key, one in adapter.linears.items() if key in manager.pooled_names}
        weights = Weights(adapter.experts, pooled, heads)
        packed = self._pack(weights, may_stage) if adapter.experts or pooled or heads else None
        return self._hold(name, adapter, packed, digest)

    def _hold(
        self, name: str, adapter: Adapter, packed: PackedAdapter | None, digest: bytes = b""
    ) -> PooledAdapter:
        """Adds what the pool does not take."""
        manager, dtype = self._manager, self._manager.lora_config.lora_dtype
        rank = max([1, *(factors.rank for factors in adapter.linears.values())])
        others = {k: one for k, one in adapter.linears.items() if k not in manager.pooled_names}
        loaded = PooledAdapter(1, rank, host_weights(others, manager, dtype))
        loaded.packed, loaded.linear_names = packed, frozenset(adapter.linears.keys() - others)
        if packed:
            loaded.linear_names |= packed.expert_dora.keys()
        loaded.shard = _describe(loaded, digest)
        if self._has_peers and digest:  # a change in any of their shards is a change for us
            whole = hashlib.sha256(loaded.shard.digest + digest).digest()
            loaded.shard = replace(loaded.shard, digest=whole, is_shared=True)
        manager._create_merged_loras_inplace(loaded)
        _warn(name, adapter)
        return loaded
