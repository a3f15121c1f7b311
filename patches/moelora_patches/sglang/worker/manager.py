"""Stands in for SGLang's LoRA manager, with our readers and our pool."""

import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import (
    LoRABatchLayout,
    get_forward,
    get_lora,
    get_parallel,
    get_schedule,
)

from moelora_patches.sglang.engine.second_reads import is_second_read
from moelora_patches.sglang.layers.pooled_layers import PooledLayers
from moelora_patches.sglang.layers.support import check_engine, prefill_graph_sizes
from moelora_patches.sglang.worker import layouts
from moelora_patches.sglang.worker.batches import Runs, rows_of, rows_of_all_ranks
from moelora_patches.sglang.worker.checks import Checks
from moelora_patches.sglang.worker.deferred_layouts import DeferredLayouts, deferred_layers
from moelora_patches.sglang.worker.metrics import Metrics
from moelora_patches.sglang.worker.reading import Opened, Read, Reader
from moelora_patches.sglang.worker.reads import Reads, from_every_rank, from_every_stage
from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin import settings
from moelora_plugin.adapters.ranks import expert_rank_limits, least_rank_limit
from moelora_plugin.adapters.shards.packing import PackedAdapter, largest_adapter
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.arena import Pool
from moelora_plugin.scheduling import refusals
from moelora_plugin.scheduling.capacity import Capacity, fits, left
from moelora_plugin.scheduling.gpu_cache import GpuCache
from moelora_plugin.scheduling.messages import Command, Evict, Place
from moelora_plugin.scheduling.refusals import refusal_message
from moelora_plugin.terminal import printable

logger = logging.getLogger("sglang.moelora")

_ALL_STAY = (
    "Under data-parallel attention all loaded adapters stay in the pool, which has no room for "
    "it. Unload one, or start with more slots or a larger MOELORA_POOL_GB."
)

Verdict = tuple[str | None, int, bytes]  # a rank's reason to refuse, its bytes, the files' digest


@dataclass(frozen=True)
class _Loaded:
    number: int
    packed: PackedAdapter
    size: Capacity  # one slot, and its bytes on the rank that has most, so that all schedule alike
    layers: frozenset[str]
    marked: frozenset[str]


class Manager:
    lora_backend = SimpleNamespace(skip_inactive_dense_lora=False)

    def __init__(self, runner: Any) -> None:
        check_engine(runner)
        options, dtype = get_lora(), runner.dtype
        self.attn_dp_enabled: bool = get_parallel().attn_dp_enabled
        slots = getattr(options, "max_device_loras", None) or options.max_loras_per_batch
        self.memory_pool = SimpleNamespace(max_device_loras=slots, max_loras_per_batch=slots)
        self.lora_refs: dict[str, Any] = {}
        self._loaded: dict[str, _Loaded] = {}
        self._digests: dict[str, bytes] = {}  # by name, also of those that SGLang has dropped
        self._by_slot: list[int | None] = [None] * slots
        self._claimed: dict[int, _Loaded] = {}  # by number, those of the last batch
        self._unloaded: list[int] = []
        self._numbers = itertools.count(1)
        self._batch: object = None
        self._is_asleep = False
        self.held_unloads: list[Any] = []  # the host's requests
        self.has_met_unloaded = False  # in a waiting request
        # Under pipeline parallelism, by the adapter's id: the host's loads, and what decides them.
        self.unsettled: dict[str, Any] = {}
        self.verdicts: dict[str, list[Verdict]] = {}
        self.to_relay: list[object] = []
        self._fetches_late: bool = bool(options.enable_lora_overlap_loading)
        self._host_limit = getattr(options, "max_host_loras", None) or getattr(
            options, "max_loaded_loras", None
        )

        self._host_model = runner.model
        config, stage = runner.model_config.hf_text_config, get_parallel().pp_rank
        self.model = model = RunningModel(
            runner.model, config, dtype, stage, get_parallel().pp_size
        )
        # The host refuses to capture a prefill with LoRA on an indexer.
        self.supports_prefill_cuda_graph = bool(prefill_graph_sizes()) and not model.indexer_queries
        deferred = deferred_layers(runner, model)
        misplaced = layouts.find_faults(runner.model, model, deferred)  # before layers are bound
        self._deferred = DeferredLayouts(runner.model, model, deferred) if deferred else None
        is_invariant = runner.server_args.enable_deterministic_inference
        model.dora_faults = {n: one.dora_fault(is_invariant) for n, one in model.experts.items()}
        device = next(runner.model.parameters()).device
        self.reader = reader = Reader(model, dtype, pins_memory=device.type == "cuda")
        first = [(ref, self._open_at_start(ref)) for ref in options.lora_paths or ()]
        reader.max_rank = max_rank = options.max_lora_rank or max(
            from_every_stage(max(least_rank_limit(one) for _, (one, _) in first))
        )
        limits, _ = expert_rank_limits(max_rank, None)
        own = slots * largest_adapter(reader.shards, limits, max_rank) * dtype.itemsize
        pool_bytes = settings.pool_bytes() or max(from_every_stage(own))
        self._gpu_cache = GpuCache((slots, pool_bytes), self._carry_out)
        self._pool = Pool(reader.shards, slots, pool_bytes // dtype.itemsize, dtype, device)
        self._layers = PooledLayers(
            model,
            self._pool,
            limits,
            slots,
            _most_tokens(runner),
            is_invariant,
            self.attn_dp_enabled,
        )
        self.checks = Checks(runner.model, model, self._layers, misplaced)
        self.reads = Reads[Read](device)
        is_first = get_parallel().tp_group.rank_in_group == get_parallel().pp_rank == 0
        self._metrics = Metrics() if runner.server_args.enable_metrics and is_first else None
        for ref, opened in first:
            read = reader.pack(partial(tuple, opened))
            verdicts = from_every_stage(self.verdict_on(ref, read))
            if not (result := self._load(ref, read, verdicts)).success:
                raise AdapterError(result.error_message)
        self._publish()
        logger.info(
            "moelora replaced the LoRA manager, for %d MoE layers and %d linear layers; "
            "%s kernels; adapter pool %.2f GiB.",
            *(len(model.experts), len(model.linears), self._layers.kernels.name),
            self._pool.arena.nbytes / 2**30,
        )

    def _open_at_start(self, ref: Any) -> Opened:
        try:
            return self.reader.open_file(ref)
        except AdapterError as error:
            raise AdapterError(refusal_message(ref.lora_name, error)) from None

    def check_model(self, runner: Any) -> None:
        self.checks.run_at_start(runner)
        self.reset_lora_batch()
        for key, ref in self.lora_refs.items():
            if cause := self.fault_of(key):
                raise AdapterError(refusal_message(ref.lora_name, cause))

    def fault_of(self, lora_id: str | None) -> str | None:
        """Why a loaded adapter has turned out not to be served."""
        adapter = self._loaded.get(lora_id or "")
        return self.checks.fault_in(adapter.layers) if adapter else None

    # Loading. Every tensor-parallel rank gets each call.

    def _result(self, error: str = "") -> Any:
        loaded = {ref.lora_name: ref.lora_path for ref in self.lora_refs.values()}
        return LoRAUpdateOutput(success=not error, error_message=error, loaded_adapters=loaded)

    def _fault(self, ref: Any, read: Read) -> str | None:
        if isinstance(read.packed, str):
            return read.packed
        if is_second_read(ref) and read.digest != self._digests.get(ref.lora_name):
            return (
                "It had to be read again, and its files now hold other weights than those "
                "that were loaded. Restore them, or load the new ones."
            )
        return self.checks.fault_in(read.layers)

    def verdict_on(self, ref: Any, read: Read) -> Verdict:
        return self._fault(ref, read), getattr(read.packed, "nbytes", 0), read.digest

    def _load(self, ref: Any, read: Read, verdicts: list[Verdict] | None = None) -> Any:
        """On every rank, or on none."""
        packed, verdicts = read.packed, verdicts or from_every_rank(self.verdict_on(ref, read))
        faults, sizes, digests = zip(*verdicts, strict=True)
        reason, size = next(filter(None, faults), None), (1, max(sizes))
        if any(one.lora_name == ref.lora_name for one in self.lora_refs.values()):
            # SGLang looks for these two words when requests race to load an adapter again.
            reason = "That name is already loaded. Unload it first."
        if not reason and len(set(digests)) > 1:
            reason = refusals.DIFFERENT_SAVES.message
        if reason := reason or self._lack_of_room(size, ref.pinned):
            logger.error("%s", printable(message := refusal_message(ref.lora_name, reason)))
            self._publish(refusals=1)
            return self._result(message)
        for sentence in read.warnings:
            logger.warning("Adapter %r: %s", ref.lora_name, sentence)
        assert isinstance(packed, PackedAdapter)
        number = next(self._numbers)
        self._loaded[ref.lora_id] = _Loaded(number, packed, size, read.layers, read.marked)
        self._gpu_cache.set_pin(number, size if ref.pinned or self.attn_dp_enabled else None)
        self.lora_refs[ref.lora_id], self._digests[ref.lora_name] = ref, read.digest
        self._publish(loads=1, load_seconds=time.monotonic() - read.started)
        return self._result()

    def _publish(self, **events: float) -> None:
        if self._metrics:
            residents = self._gpu_cache.residents
            used = sum(size[1] for size in residents.values())
            self._metrics.record(
                pool_used_bytes=used,
                pool_free_bytes=self._gpu_cache.capacity[1] - used,
                host_used_bytes=sum(one.size[1] for one in self._loaded.values()),
                resident_adapters=len(residents),
                loaded_adapters=len(self._loaded),
                **events,
            )

    def note_sleep(self, is_asleep: bool) -> None:
        if is_asleep != self._is_asleep:
            self._is_asleep = is_asleep
            self.model.base_copies.note_sleep(self._host_model, is_asleep)

    def note_new_base_weights(self, is_update: bool) -> None:
        self._layers.bindings.forget_derived()
        if self._deferred and is_update and not self._is_asleep:
            self.checks.unconfirmed = self._deferred.faults_after_update()

    def _lack_of_room(self, size: Capacity, is_pinned: bool) -> str | None:
        """Every loaded adapter must fit beside the pinned ones, or its requests would starve."""
        gpu_cache, room = self._gpu_cache, self._gpu_cache.beside_pins
        if not fits(size, gpu_cache.capacity):
            return refusals.larger_than_pool(size, gpu_cache.capacity).message
        if self.attn_dp_enabled:  # each rank schedules alone, and any mix must fit
            return None if fits(size, room) else _ALL_STAY
        if not fits(size, room):
            return refusals.beside_pins(size, room).message
        others = [one.size for one in self._loaded.values() if one.number not in gpu_cache.pinned]
        if is_pinned and not all(fits(one, left(room, [size])) for one in [(1, 0), *others]):
            return "Pinned, it would leave no room for the other adapters. Load it unpinned."
        return None

    def load_lora_adapter(self, lora_ref: Any) -> Any:
        read = self.reads.take_result(lora_ref) or self.reader.read_file(lora_ref)
        result = self._load(lora_ref, read, self.verdicts.pop(lora_ref.lora_id, None))
        # The first stage answers for all. The host stops if a later one reports a failure.
        return self._result() if get_parallel().pp_rank else result

    def load_lora_adapter_from_tensors(
        self, lora_ref: Any, tensors: Any, config_dict: Any, added_tokens_config: Any = None
    ) -> Any:
        read = self.reader.read_tensors(lambda: (tensors, config_dict, added_tokens_config))
        return self._load(lora_ref, read)

    def unload_lora_adapter(self, lora_ref: Any) -> Any:
        """It leaves the pool before the next batch, on the stream of the steps."""
        # By name: if a client hangs up during a load, SGLang never learns that adapter's id.
        by_name = {one.lora_name: key for key, one in self.lora_refs.items()}
        # The front end follows a load that has passed its limit with an unload.
        is_dropped = bool(self._host_limit and len(by_name) > self._host_limit)
        self.lora_refs.pop(key := by_name.get(lora_ref.lora_name, ""), None)
        if adapter := self._loaded.pop(key, None):
            self._gpu_cache.set_pin(adapter.number, None)
            self._unloaded.append(adapter.number)
        self._publish(host_evictions=is_dropped)
        return self._result()

    # Scheduling

    @property
    def has_work(self) -> bool:
        """For the scheduler's next turn, even if that brings no request."""
        return bool(self.reads.held or self.unsettled or self.held_unloads or self.has_met_unloaded)

    @property
    def num_pinned_loras(self) -> int:
        return len(self._gpu_cache.pinned)

    def _adapters(self, lora_ids: Iterable[str | None]) -> dict[int, _Loaded]:
        """By number, in the same order on every rank."""
        adapters = (self._loaded[key] for key in sorted(filter(None, set(lora_ids))))
        return {one.number: one for one in adapters}

    def validate_lora_batch(self, lora_ids: set[str | None]) -> bool:
        if not self._loaded.keys() >= set(filter(None, lora_ids)):
            self.has_met_unloaded = True
            return False
        sizes = {number: one.size for number, one in self._adapters(lora_ids).items()}
        return min(left(self._gpu_cache.capacity, (sizes | self._gpu_cache.pinned).values())) >= 0

    def note_turn(self, request: Any, fits: bool) -> None:
        if self._metrics and request.lora_id:
            self._metrics.note_turn(request, fits)

    def fetch_new_loras(self, new_loras: set[str | None], pp_loras: Any = None) -> None:
        needed, gpu_cache = self._adapters(new_loras), self._gpu_cache
        if needed.keys() == self._claimed.keys() and not self._unloaded:
            return
        evictions = gpu_cache.evictions
        for number in self._claimed:
            gpu_cache.release(number)
        while self._unloaded:
            gpu_cache.evict(self._unloaded.pop())
        self._claimed = needed
        # Residents first, or a newcomer could evict one of them.
        for number in sorted(needed, key=lambda one: one not in gpu_cache.residents):
            if not gpu_cache.claim(number, needed[number].size):
                raise RuntimeError("SGLang made a batch whose adapters do not fit in the pool.")
            if number in gpu_cache.arriving:  # the step follows the copy on its stream
                gpu_cache.arrive(number)
        self._publish(evictions=gpu_cache.evictions - evictions)

    def _carry_out(self, order: Command) -> None:
        match order:
            case Place(number):
                self._pool.place(slot := self._by_slot.index(None), self._claimed[number].packed)
                self._by_slot[slot] = number
            case Evict(number):
                slot = self._by_slot.index(number)
                adapter: list[object] = [self._pool.adapter_in(slot)]
                self._pool.release(slot)
                self.reads.dispose_of(adapter)
                self._by_slot[slot] = None

    # A step

    def prepare_lora_batch(self, forward_batch: Any) -> None:
        head = self.model.head
        if self._fetches_late and not self.attn_dp_enabled:  # the host has left it to its loader
            self.fetch_new_loras(set(forward_batch.lora_ids))
        if self.attn_dp_enabled:
            get_forward().set("lora_batch_layout", LoRABatchLayout.DP_LOCAL)
            rows = rows_of_all_ranks(forward_batch, bool(head and head.is_gathered))
            self.fetch_new_loras(rows.adapters)
        elif any(forward_batch.lora_ids) or self.checks.is_starting:
            rows = rows_of(forward_batch)
        else:
            return self.reset_lora_batch()
        adapters = self._adapters(rows.adapters)
        if (batch := (rows.tokens, rows.gathered, list(self._by_slot))) != self._batch:
            marked = frozenset[str]().union(*(one.marked for one in adapters.values()))
            own, gathered = self._numbers_of(rows.tokens), self._numbers_of(rows.gathered)
            self._layers.assign(own, self._by_slot, marked, gathered)
            self._batch = batch
        if head:
            head.follow(self._numbers_of(rows.scored) if rows.scored else None, self._by_slot)
        self._layers.bindings.derive(map(self._by_slot.index, adapters))

    def _numbers_of(self, runs: Runs) -> list[int]:
        """Of each row's adapter."""
        numbers = [self._loaded[key].number if key else 0 for key, _ in runs]
        return np.repeat(numbers, [length for _, length in runs]).tolist() if runs else []

    def reset_lora_batch(self) -> None:
        self._layers.assign([], self._by_slot, frozenset())
        self._batch = None

    def reset_routing_cache(self) -> None:
        """Our layers keep nothing between steps."""

    def init_decode_cuda_graph_batch_info(self, *sizes: int, **named: int) -> None:
        """Our buffers never move."""

    init_prefill_cuda_graph_batch_info = init_decode_cuda_graph_batch_info

    def can_use_prefill_cuda_graph(self, forward_batch: Any) -> bool:
        """If not, the host runs the batch eagerly."""
        adapters = self._adapters(forward_batch.lora_ids).values()
        is_prefill = forward_batch.forward_mode in (ForwardMode.EXTEND, ForwardMode.MIXED)
        return is_prefill and all(
            self.checks.are_in_prefill_graphs(one.layers, forward_batch) for one in adapters
        )


def _most_tokens(runner: Any) -> int:
    """One request may pass the limit on a prefill, and decoding requests may join a chunk."""
    schedule = get_schedule()
    chunk = schedule.chunked_prefill_size or 0
    own = (chunk if chunk > 0 else runner.model_config.context_len) + schedule.max_prefill_tokens
    return max([own * get_parallel().attn_dp_size, *prefill_graph_sizes()])
