"""From a linear layer's layout to its shard in the pool, and the check that the two agree."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from moelora_patches.layout_probe.placement import Placement, Source
from moelora_patches.vllm.layers.linear.slicing import output_slices, slice_layer
from moelora_patches.vllm.worker.checks.layouts import Layout, Linear, leaf
from moelora_plugin.adapters.base_model import is_router
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.shards.linear_shard import Slice, Slicing
from moelora_plugin.errors import AdapterError

REORDERED = "vLLM reorders its rows as it loads it, and the adapter's rows would keep their order"


@dataclass(frozen=True)
class Fitted:
    slicing: Slicing
    names: dict[str, str]  # by each source's name: the name of the layer, or of one of its parts


def _split_repeats(placement: Placement) -> list[tuple[Source, torch.Tensor]]:
    """One source may fill two slices, as Gemma 4's k does."""
    runs = []
    for source, rows in placement.runs:
        halves = rows.chunk(2)
        is_repeated = len(halves) == 2 and torch.equal(*halves)
        runs += [(source, half) for half in halves] if is_repeated else [(source, rows)]
    return runs


def _as_rows(rows: torch.Tensor) -> Sequence[int]:
    listed = rows.tolist()
    plain = range(listed[0], listed[0] + len(listed))
    return plain if listed == list(plain) else tuple(listed)


def _part_names(layer: Linear, sources: Sequence[str]) -> list[str]:
    """The host's names for the sources, or else the checkpoint's."""
    parent = layer.name.removesuffix(leaf(layer.name))
    declared = sorted(layer.parts, key=len, reverse=True)
    matched = [
        next((one for one in declared if source.endswith(f".{one.removeprefix(parent)}")), None)
        for source in sources
    ]
    if not any(matched) and len(layer.parts) == len(sources):
        return list(layer.parts)
    return [name or source for name, source in zip(matched, sources, strict=True)]


def _declared_rows(slices: Sequence[Slice]) -> list[int]:
    firsts = itertools.accumulate((one.size for one in slices), initial=0)
    return [first + row for one, first in zip(slices, firsts, strict=False) for row in one.rows]


def _edges(slices: Sequence[Slice]) -> set[int]:
    return set(itertools.accumulate(one.size for one in slices))


def _fit(layer: Linear, placement: Placement, is_fully_sharded: bool) -> Fitted:
    runs = _split_repeats(placement)
    slices = [Slice(source.outputs, _as_rows(rows)) for source, rows in runs]
    sources = [source.module for source, _ in runs]
    part_sizes: tuple[int, ...] = ()
    if len(runs) > 1:
        names = parts = _part_names(layer, sources)
        part_sizes, declared = tuple(one.size for one in slices), output_slices(layer.module)
        # One part may fill several, as Qwen3.5's in_proj_qkv does. Tinker trains those apart.
        if _edges(slices) < _edges(declared) and _declared_rows(declared) == _declared_rows(slices):
            slices = declared
    else:
        names, parts, declared = [layer.name], [], output_slices(layer.module)
        is_whole = sum(one.size for one in declared) == slices[0].size
        if is_whole and _declared_rows(declared) == list(slices[0].rows):
            slices, parts = declared, list(layer.parts)  # so an adapter may also come in parts
    slicing = slice_layer(layer.module, parts, is_fully_sharded, slices)
    return Fitted(replace(slicing, part_sizes=part_sizes), dict(zip(sources, names, strict=True)))


def _packs_as_loaded(name: str, fitted: Fitted, placement: Placement) -> bool:
    """Packs an adapter whose B holds its own row numbers, and compares that with the weight."""
    adapter = {
        fitted.names[source.module]: LinearFactors(
            torch.empty(1, 0), torch.arange(source.outputs)[:, None], 1.0, source.module
        )
        for source, _ in placement.runs
    }
    try:
        packed = torch.cat([b for _, b in fitted.slicing.shard.entries(name, adapter).values()])
    except AdapterError:
        return False
    loaded = torch.cat([rows for _, rows in placement.runs])[fitted.slicing.first_output :]
    is_cut = fitted.slicing.is_reduced
    return torch.equal(packed.flatten(), loaded[: len(packed)] if is_cut else loaded)


def _with_room_for_weight(layer: Linear, slicing: Slicing) -> Slicing:
    shard, linear = slicing.shard, layer.module
    is_whole = shard.shape.inputs == linear.input_size and shard.shape.outputs == (
        linear.output_size,
    )
    if is_whole and is_router(layer.name, linear.output_size):
        return replace(slicing, shard=replace(shard, takes_weight=True))
    return slicing


def _keeps_order(placement: Placement) -> bool:
    """All that the host's own LoRA layers can follow."""
    return all((rows.diff() > 0).all() for _, rows in _split_repeats(placement))


@dataclass
class LinearShards:
    slicings: dict[str, Slicing] = field(default_factory=dict)  # of the pooled layers
    aliases: dict[str, str] = field(default_factory=dict)  # the host's names, by the checkpoint's
    other_order: set[str] = field(default_factory=set)  # checkpoint names with no alias
    faults: dict[str, str] = field(default_factory=dict)

    def add_pooled(self, layer: Linear, layout: Layout | str, is_fully_sharded: bool) -> None:
        if isinstance(layout, Layout):
            fitted = _fit(layer, layout.placement, is_fully_sharded)
            if _packs_as_loaded(layer.name, fitted, layout.placement):
                self.slicings[layer.name] = _with_room_for_weight(layer, fitted.slicing)
                return self._name(layout, fitted.names)
        self.faults[layer.name] = layout if isinstance(layout, str) else REORDERED
        self.slicings[layer.name] = slice_layer(layer.module, layer.parts, is_fully_sharded)
        return None

    def add_stock(self, name: str, layout: Layout | str) -> None:
        if isinstance(layout, Layout) and _keeps_order(layout.placement):
            self._name(layout, {})
        else:
            self.faults[name] = layout if isinstance(layout, str) else REORDERED

    def _name(self, layout: Layout, aliases: Mapping[str, str]) -> None:
        self.aliases |= aliases
        self.other_order.update(layout.other_names)
