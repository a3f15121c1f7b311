"""Factors as views of a stream of bytes that has no values, and the same views of a real one."""

import math
from dataclasses import replace

import torch

from moelora_plugin.adapters.canonical import Factors, Matrices


def _same_view(view: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    typed = flat.view(view.dtype)
    offset = typed.storage_offset() + view.storage_offset()
    return typed.as_strided(view.shape, view.stride(), offset)


class StreamViews:
    def __init__(self, stream: torch.Tensor, device: torch.device) -> None:
        """The real streams will be on `device`."""
        self._storage, self._device = stream.untyped_storage(), device
        # By the storage of each stack: a view with all its matrices among others, and their places.
        self._stacks: dict[torch.UntypedStorage, tuple[torch.Tensor, torch.Tensor]] = {}

    def with_stacks(self, layer: list[Factors]) -> list[Factors]:
        """A stack for each list of matrices. Factors that share a list share its stack."""
        sides = {id(side): side for one in layer for side in (one.a, one.b)}
        stacks = {key: self._stack(side) for key, side in sides.items()}
        return [replace(one, a=stacks[id(one.a)], b=stacks[id(one.b)]) for one in layer]

    def _stack(self, matrices: Matrices) -> Matrices:
        if not isinstance(matrices, list):
            return matrices
        first = matrices[0]
        kinds = {(one.untyped_storage(), one.dtype, one.stride()) for one in matrices}
        if kinds != {(self._storage, first.dtype, first.stride())}:
            return matrices
        offsets = [one.storage_offset() for one in matrices]
        start = min(offsets)
        step = math.gcd(*(offset - start for offset in offsets)) or 1
        places = [(offset - start) // step for offset in offsets]
        among = first.as_strided((max(places) + 1, *first.shape), (step, *first.stride()), start)
        if places == list(range(len(places))):  # as a trainer's usual order leaves them
            return among
        stack = first.new_empty((len(matrices), *first.shape))
        self._stacks[stack.untyped_storage()] = among, torch.tensor(places, device=self._device)
        return stack

    def knows(self, view: torch.Tensor) -> bool:
        """False for a tensor that was computed."""
        return view.untyped_storage() is self._storage or view.untyped_storage() in self._stacks

    def values(self, view: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        if stack := self._stacks.get(view.untyped_storage()):
            among, places = stack
            stream = _same_view(among, stream)[places].flatten()
        return _same_view(view, stream)
