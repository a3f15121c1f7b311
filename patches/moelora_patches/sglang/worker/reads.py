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


class Reads(Generic[_Result]):
    def __init__(self, read: Callable[[Any], _Result], device: torch.device) -> None:
        """`read` takes the host's reference to an adapter, and raises nothing."""
        set_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._read, self._loader = read, Loader[_Result](set_device)
        self._numbers = itertools.count()
        self.held: dict[int, Any] = {}  # the host's requests, by number
        self._finished: dict[int, _Result] = {}
        self._ready: dict[str, _Result] = {}  # by the adapter's id

    def start(self, request: Any) -> None:
        self.held[number := next(self._numbers)] = request
        self._loader.start(number, partial(self._read, request.to_ref()))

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

    def result(self, ref: Any) -> _Result:
        return self._ready.pop(ref.lora_id) if ref.lora_id in self._ready else self._read(ref)

    def dispose_of(self, last_references: list[object]) -> None:
        self._loader.dispose_of(last_references)
