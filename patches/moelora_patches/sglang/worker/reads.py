"""Reads of adapters on other threads, which every tensor-parallel rank starts and ends alike."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from sglang.srt.runtime_context import get_parallel

from moelora_plugin.pool.loader import Loader

_Result = TypeVar("_Result")
_IDLE_SECONDS = 0.001


def from_every_rank(value: Any) -> list[Any]:
    group = get_parallel().tp_group
    return group.all_gather_object(value) if group.world_size > 1 else [value]


def from_every_stage(value: Any) -> list[Any]:
    """From all their ranks. Only at the start, while no stage waits for another's requests."""
    group, own = get_parallel().pp_group, from_every_rank(value)
    by_stage = group.all_gather_object(own) if group.world_size > 1 else [own]
    return list(itertools.chain(*by_stage))


class Reads(Generic[_Result]):
    def __init__(self, device: torch.device) -> None:
        set_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._loader = Loader[_Result](set_device)
        self._numbers = itertools.count()
        self.held: dict[int, Any] = {}  # the host's requests, by number
        self._finished: dict[int, _Result] = {}
        self._ready: dict[str, _Result] = {}  # by the adapter's id

    def start(self, request: Any, read: Callable[[], _Result]) -> None:
        """`read` raises nothing."""
        self.held[number := next(self._numbers)] = request
        self._loader.start(number, read)

    def take_finished(self, is_decoding: bool) -> list[Any]:
        """The requests that all ranks have read for."""
        if not self.held:
            return []
        self._loader.are_steps_running = is_decoding
        if not is_decoding:  # an idle scheduler spins, and would keep the interpreter lock
            time.sleep(_IDLE_SECONDS)
        self._finished |= self._loader.take_finished()
        requests = []
        for number in sorted(set.intersection(*from_every_rank(set(self._finished)))):
            requests.append(request := self.held.pop(number))
            self._ready[request.lora_id] = self._finished.pop(number)
        return requests

    def has_result(self, ref: Any) -> bool:
        return ref.lora_id in self._ready

    def result(self, ref: Any) -> _Result:
        return self._ready[ref.lora_id]

    def take_result(self, ref: Any) -> _Result | None:
        """None if the load did not come through the scheduler's queue."""
        return self._ready.pop(ref.lora_id, None)

    def dispose_of(self, last_references: list[object]) -> None:
        self._loader.dispose_of(last_references)
