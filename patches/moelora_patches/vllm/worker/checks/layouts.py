"""Which of an adapter's rows belong to each row of a linear layer: those that the host loads there.

A layer that the host fills in any other way than with whole rows gets a cause in place of a layout.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.parameter import ModelWeightParameter

from moelora_patches.layout_probe.checkpoint import Matrix, matrices_of, still_holds
from moelora_patches.layout_probe.model_copy import ModelCopy, weight_name
from moelora_patches.layout_probe.placement import Placement, Probe, Source, Unplain
from moelora_patches.vllm.layers.linear.slicing import input_columns, output_slices

NOT_LOADED = "vLLM loads no matrix of the checkpoint into it"
CHANGED = "vLLM changes its weight as it loads it, and the adapter would need the same change"


@dataclass(frozen=True)
class Linear:
    """A layer under the host's names."""

    name: str
    module: Any
    parts: Sequence[str]  # that the model declares as merged into it


@dataclass(frozen=True)
class Layout:
    placement: Placement
    # The checkpoint's names, if they are not the host's and stand for another order of rows.
    other_names: Sequence[str] = field(default=())


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _guesses(layer: Linear) -> Iterator[list[Source]]:
    """The sources under the host's own names, in each way in which they may share the slices."""
    sizes, parts = [one.size for one in output_slices(layer.module)], layer.parts
    inputs, parameter = layer.module.input_size, weight_name(layer.module) or "weight"
    for cuts in itertools.combinations(range(1, len(sizes)), len(parts) - 1) if parts else ():
        edges = itertools.pairwise((0, *cuts, len(sizes)))
        outputs = {part: sum(sizes[a:b]) for part, (a, b) in zip(parts, edges, strict=True)}
        # Backwards, so that a k that the loader also copies to v overwrites our v.
        yield [Source(part, outputs[part], inputs, parameter) for part in reversed(outputs)]
    for name in dict.fromkeys([layer.name, getattr(layer.module, "prefix", "") or layer.name]):
        yield [Source(name, sum(sizes), inputs, parameter)]


def _by_own_names(probe: Probe, layers: Sequence[Linear]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    guesses = {layer.module: _guesses(layer) for layer in layers}
    while tried := {one: guess for one in guesses if (guess := next(guesses[one], None))}:
        placed = probe.place([source for some in tried.values() for source in some], list(tried))
        for module, placement in placed.items():
            found[module] = placement
            if placement is not Unplain:
                del guesses[module]
    return found


def _from_siblings(layer: Linear, others: Sequence[Linear]) -> Layout | str:
    """For a weight that is no parameter, but a copy of other layers', as in sparse indexers."""
    linear, runs = layer.module, []
    parent = layer.name.rpartition(".")[0]
    siblings = [one for one in others if one.name.rpartition(".")[0] == parent]
    if linear.tp_size > 1 or not hasattr(linear, "weight"):
        return NOT_LOADED
    for rows in linear.weight.split([one.size for one in output_slices(linear)]):
        same = [one for one in siblings if _has_weight(one.module, rows)]
        if len(same) != 1:
            return NOT_LOADED
        runs.append((Source(same[0].name, *rows.shape), torch.arange(len(rows))))
    return Layout(Placement(runs, torch.arange(linear.input_size)))


def _has_weight(linear: Any, rows: torch.Tensor) -> bool:
    weight = getattr(linear, "weight", None)
    return weight is not None and weight.dtype == rows.dtype and torch.equal(weight, rows)


def _has_own_names(layer: Linear, placement: Placement) -> bool:
    own = {leaf(name) for name in (layer.name, *layer.parts)}
    return all(leaf(source.module) in own for source, _ in placement.runs)


def _same_rows(one: Placement, other: Placement) -> bool:
    """Whether the sources, one below the other, give both the same rows."""

    def stacked(placement: Placement) -> torch.Tensor:
        firsts = itertools.accumulate((source.outputs for source, _ in placement.runs), initial=0)
        return torch.cat([rows + at for (_, rows), at in zip(placement.runs, firsts, strict=False)])

    return torch.equal(stacked(one), stacked(other))


def _choose(layer: Linear, real: Any, own: Any, matrices: Mapping[str, Matrix]) -> Layout | str:
    """From the placements under the checkpoint's names and under the host's."""
    if (placement := real or own) is None:
        return NOT_LOADED
    if placement is Unplain or (real and not still_holds(layer.module, real, matrices)):
        return CHANGED
    if placement.columns.tolist() != list(input_columns(layer.module)):
        return CHANGED
    if real and isinstance(own, Placement) and not _same_rows(real, own):
        # Mistral's own format has q and k in another order than the names that PEFT saves.
        return Layout(own, [source.module for source, _ in real.runs])
    return Layout(placement)


def linear_layers(model: Any, packed: Mapping[str, Sequence[str]]) -> list[Linear]:
    """Of a model that has no LoRA layers yet."""
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, LinearBase):
            parts = getattr(module, "lora_packed_modules", None) or packed.get(leaf(name), ())
            parent = name.removesuffix(leaf(name))
            layers.append(Linear(name, module, [parent + one for one in parts if len(parts) > 1]))
    return layers


def find_layouts(
    model: Any, layers: Sequence[Linear], device: torch.device
) -> dict[Any, Layout | str]:
    """By module: its layout, or why it has none."""
    copy = ModelCopy(model, ModelWeightParameter, lambda one: isinstance(one, QuantizeMethodBase))
    probe, matrices = Probe(copy, device), matrices_of(model)
    loaded = [layer for layer in layers if weight_name(layer.module)]
    sources = [Source(name, one.outputs, one.inputs) for name, one in matrices.items()]
    plain = [layer.module for layer in loaded if weight_name(layer.module) == "weight"]
    real: dict[Any, Any] = probe.place(sources, plain) if sources else {}
    unsure = [
        layer
        for layer in loaded
        if (found := real.get(layer.module)) is not Unplain
        and not (found and _has_own_names(layer, found))
    ]
    own = _by_own_names(probe, unsure)
    return {
        layer.module: _choose(layer, real.get(layer.module), own.get(layer.module), matrices)
        if weight_name(layer.module)
        else _from_siblings(layer, loaded)
        for layer in layers
    }
