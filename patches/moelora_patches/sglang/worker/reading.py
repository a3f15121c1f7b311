"""From an adapter's files or tensors to this rank's packed shard. Runs on any thread."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.ranks import check_ranks
from moelora_plugin.adapters.shards.packing import PackedAdapter, pack
from moelora_plugin.adapters.storage.files import SavedAdapter, copy_for_serving
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.loader import beside_steps

Opened = tuple[Adapter, bytes]  # with the digest of its files


@dataclass(frozen=True)
class Read:
    """This rank's shard, or why there is none."""

    packed: PackedAdapter | str
    digest: bytes = b""
    layers: frozenset[str] = frozenset()
    marked: frozenset[str] = frozenset()  # of those, the linear ones and the experts with DoRA
    warnings: Sequence[str] = ()
    started: float = 0.0


class Reader:
    max_rank: int  # may follow from the first adapters, once they are open

    def __init__(self, model: RunningModel, dtype: torch.dtype, pins_memory: bool) -> None:
        self._model, self._dtype, self._pins_memory = model, dtype, pins_memory
        self.shards = {name: one.shard for name, one in (model.experts | model.others).items()}

    def _open(self, saved: SavedAdapter, digest: bytes = b"") -> Opened:
        adapter = self._model.read(saved)
        if adapter.heads:
            raise AdapterError("It has a classifier head, which moelora serves only on vLLM.")
        return adapter, digest

    def open_file(self, ref: Any) -> Opened:
        files = copy_for_serving(ref.lora_path)
        digest = files.digest()
        with beside_steps():
            return self._open(files.parse(), digest)

    def _open_tensors(self, unpack: Callable[[], tuple[Any, ...]]) -> Opened:
        with beside_steps():
            tensors, config, added_tokens = unpack()
            if added_tokens:
                raise AdapterError("It adds tokens. Leave them out.")
            return self._open(SavedAdapter(config, tensors))

    def pack(self, opening: Callable[[], Any]) -> Read:
        """Raises nothing, or the other ranks would wait for ever."""
        started = time.monotonic()
        try:
            adapter, digest = opening()
            check_ranks(adapter, self.max_rank, None)
            with beside_steps():
                packed = pack(
                    *(adapter.experts, self.shards, self._dtype),
                    linears=adapter.linears,
                    pin_memory=self._pins_memory,
                )
        except Exception as error:
            return Read(str(error) if isinstance(error, AdapterError) else repr(error))
        linears = frozenset(
            name
            for name, one in self._model.others.items()
            if not adapter.linears.keys().isdisjoint((name, *one.shard.parts))
        )
        layers, marked = linears.union(adapter.experts), linears.union(packed.expert_dora)
        return Read(packed, digest, layers, marked, adapter.findings.warnings, started)

    def read_file(self, ref: Any) -> Read:
        return self.pack(partial(self.open_file, ref))

    def read_tensors(self, unpack: Callable[[], tuple[Any, ...]]) -> Read:
        """`unpack` gives the tensors, the config and the added tokens."""
        return self.pack(partial(self._open_tensors, unpack))
