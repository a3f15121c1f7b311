"""Read a trainer's tensors once, and pack each later set like them with the same copies.

This runs in a worker. Reading takes Python for each tensor, which would be most of an update's
time. The reading is done on tensors with no values, so that none of its decisions can rest on them.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch

from moelora_plugin.adapters.base_model import BaseModel
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.shards.interface import Shards, Weights
from moelora_plugin.adapters.shards.packing import PackedAdapter
from moelora_plugin.adapters.shards.staging import StagingPlan, plan_staging
from moelora_plugin.adapters.shards.views import StreamViews
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.tensor_payload import unpack

_KEPT = 8  # plans, of a few MiB each


class PayloadPlans:
    def __init__(
        self, model: BaseModel, shards: Shards, dtype: torch.dtype, check: Callable[[Adapter], None]
    ) -> None:
        """`check` raises for an adapter that the pool may not take whole."""
        self._model, self._shards, self._dtype, self._check = model, shards, dtype, check
        self._find = lru_cache(_KEPT)(self._make)

    def _make(
        self, header: bytes, size: int, device: torch.device
    ) -> tuple[Adapter, StagingPlan, StreamViews] | None:
        stream = torch.empty(size, dtype=torch.uint8, device="meta")
        saved, views = unpack(stream, header), StreamViews(stream, device)
        try:
            adapter = read_adapter(saved.fields, saved.tensors, self._model, has_values=False)
            self._check(adapter)
            adapter.experts = {
                name: views.with_stacks(one) for name, one in adapter.experts.items()
            }
            weights = Weights(adapter.experts, adapter.linears)
            plan = plan_staging(weights, self._shards, self._dtype, stream.device)
        except (RuntimeError, TypeError, AdapterError):
            return None  # it needs values, or has a fault that the usual reading will name
        if adapter.heads or adapter.copies or not (plan and all(map(views.knows, plan.sources))):
            return None
        return adapter, plan, views

    def pack(
        self, header: bytes, size: int, device: torch.device, stream: Callable[[], torch.Tensor]
    ) -> tuple[Adapter, PackedAdapter] | None:
        """The adapter has only names and shapes. None leaves the payload to the usual reading."""
        if (found := self._find(header, size, device)) is None:
            return None
        adapter, plan, views = found
        packed = plan.run(device, map(partial(views.values, stream=stream()), plan.sources))
        return (adapter, packed) if packed else None
