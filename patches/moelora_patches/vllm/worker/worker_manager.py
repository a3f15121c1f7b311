"""A worker's side: hold versions in CPU memory, and carry out the adapter scheduler's commands.

An exception in one of several workers leaves the answers of the others unread, and so ends the
engine. Failures therefore go back as values.
"""

import os
import weakref
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from vllm import exceptions
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from moelora_patches.vllm.engine import cpu_limits, kv_transfer
from moelora_patches.vllm.engine.requests import VersionRequest, reloads, source_of
from moelora_patches.vllm.versions import features
from moelora_patches.vllm.versions.lora_parts import gpu_sync_allowed
from moelora_patches.vllm.worker import base_weights, other_patches
from moelora_patches.vllm.worker.built_adapters import as_saved
from moelora_patches.vllm.worker.manager import Manager, PooledAdapter, logger
from moelora_patches.vllm.worker.reading import Reader
from moelora_plugin.adapters.shards import staging
from moelora_plugin.errors import AdapterError, SetupError
from moelora_plugin.pool.loader import Loader
from moelora_plugin.scheduling import cuda_ipc, refusals
from moelora_plugin.scheduling.messages import (
    Command,
    Deliver,
    Delivered,
    Drop,
    Evict,
    Failure,
    Offered,
    Place,
    Read,
    Report,
    Source,
)
from moelora_plugin.scheduling.tensor_payload import NO_FILE, Inbox

_TORCHRUN = "external_launcher"  # each rank is an engine of its own, and all get the same calls


@dataclass
class _Changes:
    """What code inside the worker has asked for, by the user's id."""

    removed: set[int] = field(default_factory=set)
    offered: dict[int, tuple[str, str]] = field(default_factory=dict)  # name and path
    pinned: set[int] = field(default_factory=set)


def _as_failure(error: Exception) -> Failure:
    is_missing = features.HAS_NOT_FOUND_ERROR and isinstance(
        error, exceptions.LoRAAdapterNotFoundError
    )
    if is_missing or isinstance(error, AdapterError | SetupError):
        return Failure(str(error))
    logger.exception("Loading an adapter failed.")
    return Failure(repr(error), is_adapters_fault=False)


def _agreed(result: PooledAdapter | Failure) -> PooledAdapter | Failure:
    """For ranks that share no adapter scheduler, which would compare what they read."""
    outcomes: list[Any] = [result if isinstance(result, Failure) else result.shard.saved_digest]
    for group in (get_tp_group(), get_pp_group()):
        gathered: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(gathered, outcomes, group.cpu_group)
        outcomes = [one for some in gathered for one in some]
    failure = next((one for one in outcomes if isinstance(one, Failure)), None)
    return failure or (refusals.DIFFERENT_SAVES if len(set(outcomes)) > 1 else result)


class WorkerManager(LRUCacheWorkerLoRAManager):
    _manager_cls = Manager
    _adapter_manager: Manager

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._workers = vllm_config.parallel_config.world_size
        self._is_own_engine = vllm_config.parallel_config.distributed_executor_backend == _TORCHRUN
        kv_transfer.check_connector(vllm_config)
        self._shares_blocks = kv_transfer.has_connector(vllm_config)
        self._cpu_bytes = cpu_limits.most_bytes(vllm_config)
        self._held: dict[int, PooledAdapter] = {}  # by the version's number
        self._arriving: set[int] = set()
        self._inbox = Inbox()
        self._listed: set[int] = set()
        self._offers: dict[int, PooledAdapter] = {}
        self._changes = _Changes()

    def create_lora_manager(self, model: Any, vllm_config: Any) -> Any:
        is_listed = any(hasattr(one, "get_expert_mapping") for one in (model, *model.children()))
        if features.NEEDS_EXPERT_NAMES and not is_listed:
            # The host insists on a list of the experts' names, which our readers have no use for.
            model.get_expert_mapping = lambda: [("experts.w13_", "experts.0.w1.", 0, "w1")]
        other_patches.check_loading()
        model = super().create_lora_manager(model, vllm_config)
        base_weights.accept_both_spellings(model, self._adapter_manager.note_new_base_weights)
        self._adapter_manager.on_built_adapter = self._offer_built
        self._adapter_manager._registered_adapters.__missing__ = self._stand_in_for
        return model

    @cached_property
    def _reader(self) -> Reader:
        has_peers = self.serves_other_engines() or (self._is_own_engine and self._workers > 1)
        has_peers |= self._shares_blocks
        return Reader(self._adapter_manager, has_peers, self._workers == 1 and not has_peers)

    @cached_property
    def _loader(self) -> Loader[PooledAdapter | Failure]:
        if self.device.type != "cuda":
            return Loader(None)
        return Loader(partial(torch.cuda.set_device, torch.cuda.current_device()))

    # What the adapter scheduler asks

    def capacity(self) -> tuple[int, int]:
        """The bytes for adapters in the pool, and in CPU memory."""
        pool = self._adapter_manager.pool
        return pool.arena.nbytes if pool else 0, self._cpu_bytes

    def note_sleep(self, is_asleep: bool) -> None:
        manager = self._adapter_manager
        manager.note_new_base_weights()
        if is_asleep:  # a trainer is about to need the GPU's memory
            self._loader.finish_deferred()
        with gpu_sync_allowed():
            manager.base_copies.note_sleep(manager.model, is_asleep)

    def serves_other_engines(self) -> bool:
        return any(one.gathers_tokens for one in self._adapter_manager.expert_layers.values())

    def slot_of(self, number: int) -> int:
        return self._adapter_manager.lora_index_to_id.index(number)

    def process_on(self, gpu: str) -> int:
        is_here = self._reader.gpu is not None and cuda_ipc.gpu_id(self._reader.gpu) == gpu
        return os.getpid() if is_here else 0

    def receive_whole(self, payload: str, stream: torch.Tensor | cuda_ipc.Handle) -> bool:
        assert self._reader.gpu is not None
        try:
            if not isinstance(stream, torch.Tensor):
                stream = cuda_ipc.open_shared(stream, self._reader.gpu)
        except RuntimeError as error:
            logger.info("An adapter goes through CPU memory, since CUDA IPC failed: %s", error)
            return False
        self._inbox.receive_whole(payload, stream)
        return True

    def take_changes(self) -> _Changes:
        changes, self._changes = self._changes, _Changes()
        return changes

    def execute(
        self, commands: list[Command], waits: bool, is_running: bool, listed: set[int]
    ) -> Report:
        report, results = Report(), dict[int, PooledAdapter | Failure]()
        self._listed = listed - self._changes.removed
        self._loader.are_steps_running = is_running
        for command in commands:
            match command:
                case Deliver():
                    self._inbox.receive(command.payload, command.size, command.piece)
                case Read(number, Source(tensors=Offered(key))):
                    lost = Failure("It was added on only some of the workers. Add it on all.")
                    results[number] = self._offers.pop(key, lost)
                case Read(number, source) if waits:
                    result = self._read(self._reader, source)
                    results[number] = _agreed(result) if self._is_own_engine else result
                case Read(number, source):
                    self._loader.start(number, partial(self._read, self._reader, source))
                case Place(number):
                    if failure := self._place(number, background=not waits):
                        report.placed[number] = failure
                case Evict(number):
                    self._adapter_manager.remove_adapter(number)
                case Drop(number):
                    self._drop(number, waits)

        for number, result in (results | self._loader.take_finished()).items():
            if isinstance(result, Failure):
                report.read[number] = result
            else:
                result.id, self._held[number], report.read[number] = number, result, result.shard
        for number in list(filter(self._adapter_manager.has_arrived, self._arriving)):
            self._arriving.remove(number)
            report.placed[number] = None
        report.stalled = self._loader.stalled()
        return report

    def _read(self, reader: Reader, source: Source) -> PooledAdapter | Failure:
        try:
            tensors = source.tensors
            payload = self._inbox.take(tensors.payload) if isinstance(tensors, Delivered) else None
            with gpu_sync_allowed():
                return self._moving_to_cpu(reader.read(source, payload))
        except Exception as error:
            return _as_failure(error)

    def _moving_to_cpu(self, loaded: PooledAdapter) -> PooledAdapter:
        if loaded.packed and loaded.packed.is_staged:
            self._loader.defer(partial(staging.move_to_cpu, weakref.ref(loaded.packed)))
        return loaded

    def _drop(self, number: int, waits: bool) -> None:
        last_reference: list[Any] = [self._held.pop(number, None)]
        is_staged = any(one and one.packed and one.packed.is_staged for one in last_reference)
        if not is_staged and (self._loader.has_deferred or not waits):
            self._loader.dispose_of(last_reference)

    def _place(self, number: int, background: bool) -> Failure | None:
        try:
            with gpu_sync_allowed():
                self._adapter_manager.place(self._held[number], background)
        except Exception as error:
            return _as_failure(error)
        self._arriving.add(number)
        return None

    def _apply_adapters(self, lora_requests: set[LoRARequest]) -> None:
        """Within the model step."""
        manager, with_vectors = self._adapter_manager, []
        for request in filter(None, lora_requests):
            number = request.lora_int_id
            if isinstance(request, VersionRequest):
                if number not in manager.lora_index_to_id:  # a warm-up run has emptied the slots
                    manager.place(self._held[number], background=False)
                if (packed := self._held[number].packed) and packed.needs_base_weights:
                    with_vectors.append(number)
            elif number <= manager.lora_slots and manager.get_adapter(number):
                manager.activate_adapter(number)  # a warm-up adapter
            else:
                raise RuntimeError(
                    f"The adapter {request.lora_name!r} was scheduled without moelora's consent. "
                    "Use vLLM's own scheduler, or a subclass that always calls its schedule method."
                )
        manager.derive(with_vectors)

    # What the host and RL frameworks ask of a worker. The engine core catches up with it later.

    def list_adapters(self) -> set[int]:
        return self._listed | self._offers.keys() | self._warm_up_adapters()

    def _warm_up_adapters(self) -> set[int]:
        manager = self._adapter_manager
        return {number for number in manager.list_adapters() if number <= manager.lora_slots}

    @property
    def _keeps_slots(self) -> bool:
        """An idle engine's dummy steps would empty the slots that other engines' tokens need."""
        return bool(self._held) and self.serves_other_engines()

    def remove_all_adapters(self) -> None:
        if not self._keeps_slots:
            super().remove_all_adapters()

    def add_dummy_lora(self, lora_request: LoRARequest, rank: int) -> bool:
        if self._keeps_slots:
            return False
        users = self._listed, self._offers
        self._listed, self._offers = set(), {}  # the host would skip an id that a user has taken
        self._adapter_manager.on_built_adapter = None
        try:
            return super().add_dummy_lora(lora_request, rank)
        finally:
            self._listed, self._offers = users
            self._adapter_manager.on_built_adapter = self._offer_built

    def add_adapter(self, lora_request: LoRARequest) -> bool:
        key, source = lora_request.lora_int_id, source_of(lora_request)
        is_new = source.tensors or reloads(lora_request) or key not in self.list_adapters()
        if is_new or self.serves_other_engines():
            self._offer(key, source)
        return True

    def _offer(self, key: int, source: Source) -> None:
        if self.serves_other_engines():
            raise AdapterError(refusals.FIXED_AT_START)
        with gpu_sync_allowed():
            loaded = self._moving_to_cpu(self._reader.read(source, is_offered=True))
        size, capacity = (1, loaded.shard.pool_bytes), (1, self.capacity()[0])
        if size > capacity:
            raise AdapterError(refusals.larger_than_pool(size, capacity).message)
        self._offers[key], self._changes.offered[key] = loaded, (source.name, source.path)

    def _offer_built(self, built: LoRAModel) -> None:
        """AReaL reads tensors with vLLM's own code, and hands the result to the LoRA manager."""
        self._offer(built.id, Source(str(built.id), f"{NO_FILE}{built.id}", as_saved(built)))

    def _stand_in_for(self, key: int) -> LoRAModel:
        """AReaL first looks up the old adapter by its id, to count its modules for a log."""
        if key not in self.list_adapters():
            raise KeyError(key)
        return LoRAModel(key, 1, {})

    def remove_adapter(self, adapter_id: int) -> bool:
        was_loaded = adapter_id in self.list_adapters()
        if was_loaded and self.serves_other_engines():
            raise AdapterError(refusals.FIXED_AT_START)
        self._listed.discard(adapter_id)
        self._offers.pop(adapter_id, None)
        self._changes.offered.pop(adapter_id, None)
        self._changes.pinned.discard(adapter_id)
        self._changes.removed.add(adapter_id)
        return was_loaded

    def pin_adapter(self, adapter_id: int) -> bool:
        if adapter_id not in self.list_adapters():
            raise refusals.not_loaded(adapter_id)
        self._changes.pinned.add(adapter_id)
        return True
