"""Ask a model's own `load_weights` where each row and column of a checkpoint's matrix goes.

It loads matrices of row numbers, and then of column numbers, into a copy of the model. Each is one
column or row with stride 0, so the probe takes next to no memory whatever the model's size.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moelora_patches.layout_probe.model_copy import ModelCopy

# An element is (source + 1) * _SPAN + its row or column. Zero is one that nothing has written.
_SPAN = 1 << 24
_ROWS, _COLUMNS = 0, 1
_aten = torch.ops.aten


@dataclass(frozen=True)
class Source:
    """A matrix of a checkpoint."""

    module: str
    outputs: int
    inputs: int
    parameter: str = "weight"


@dataclass(frozen=True)
class Placement:
    """Of one linear layer on this rank."""

    runs: list[tuple[Source, torch.Tensor]]  # from the first row down: a source, and its rows
    columns: torch.Tensor


class Unplain:
    """The layer has received something other than whole rows and columns."""


class _Copies(TorchDispatchMode):
    """Lets a loader write to a matrix whose other axis has stride 0."""

    def __init__(self, axis: int, storages: set[int], landed: set[float]) -> None:
        super().__init__()
        self._axis, self._storages, self._landed = axis, storages, landed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten._to_copy.default and args[0].dtype == torch.float64:
            return _aten.alias(args[0])  # a cast would round the numbers
        if (
            func is not _aten.copy_.default
            or args[0].ndim == 1  # our own write, when one of these modes is inside another
            or args[0].untyped_storage()._cdata not in self._storages
        ):
            return func(*args, **(kwargs or {}))
        into, value, other = args[0], args[1].expand(args[0].shape), 1 - self._axis
        if into.numel():
            old, new = into.select(other, 0), value.select(other, 0).to(into)
            last = value.select(other, -1).to(into)
            if self._axis == _COLUMNS:  # all of a layer's sources write this one row
                is_unplain = (last - new) % _SPAN != 0
                is_unplain |= (old != 0) & (old % _SPAN != new % _SPAN)
            else:
                is_unplain = new != last
            old.copy_(new.masked_fill(is_unplain, torch.nan))
            self._landed.add(new[0].item() // _SPAN - 1)
        return into


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Loaders remark on the weights that a probe leaves out."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _local_shape(linear: Any) -> tuple[int, int]:
    if not hasattr(linear, "output_size"):  # a router of the model's own class
        return linear.weight.shape
    return (
        getattr(linear, "output_size_per_partition", linear.output_size),
        getattr(linear, "input_size_per_partition", linear.input_size),
    )


def _decode(rows: torch.Tensor, columns: torch.Tensor, sources: Sequence[Source]) -> Any:
    rows = rows[: int(rows.ne(0).nonzero().max()) + 1]  # layers may be padded at the end
    both = torch.cat([rows, columns])
    if not ((both == both.round()) & (both >= _SPAN) & (both < (len(sources) + 1) * _SPAN)).all():
        return Unplain
    numbers, counts = (rows.long() // _SPAN - 1).unique_consecutive(return_counts=True)
    owners = [sources[number] for number in numbers.tolist()]
    runs = list(zip(owners, (rows.long() % _SPAN).split(counts.tolist()), strict=True))
    if any(own.max() >= source.outputs for source, own in runs):
        return Unplain
    return Placement(runs, columns.long() % _SPAN)


class Probe:
    def __init__(self, copy: ModelCopy, device: torch.device) -> None:
        self._copy, self._device = copy, device

    def place(
        self, sources: Sequence[Source], layers: Sequence[Any]
    ) -> dict[Any, Placement | type[Unplain]]:
        """For those of `layers` that receive anything from `sources`, loaded in that order."""
        rows, columns = (self._load(sources, layers, axis) for axis in (_ROWS, _COLUMNS))
        return {one: _decode(rows[one], columns[one], sources) for one in layers if rows[one].any()}

    def _load(
        self, sources: Sequence[Source], layers: Sequence[Any], axis: int
    ) -> Mapping[Any, torch.Tensor]:
        def spread(vector: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
            return vector.unsqueeze(1 - axis).expand(shape)

        def numbered(number: int) -> tuple[str, torch.Tensor]:
            source, first = sources[number], (number + 1) * _SPAN
            shape = source.outputs, source.inputs
            values = torch.arange(first, first + shape[axis], **options)
            return f"{source.module}.{source.parameter}", spread(values, shape)

        def load(numbers: list[int]) -> None:
            try:
                self._copy.model.load_weights(map(numbered, numbers))
            except Exception:  # at a name that the model lacks, or at the weights left out
                left = [number for number in numbers if number not in landed]
                if len(left) > 1 or len(left) < len(numbers):
                    for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
                        load(half)

        options: dict[str, Any] = {"dtype": torch.float64, "device": self._device}
        vectors = {one: torch.zeros(_local_shape(one)[axis], **options) for one in layers}
        landed: set[float] = set()  # the sources' numbers
        storages = {one.untyped_storage()._cdata for one in vectors.values()}
        copies = functools.partial(_Copies, axis, storages, landed)
        for layer, vector in vectors.items():
            self._copy.set_weight(layer, spread(vector, _local_shape(layer)), copies)
        with _without_logs(), torch.no_grad(), copies():
            load(list(range(len(sources))))
        return {layer: vector.cpu() for layer, vector in vectors.items()}
