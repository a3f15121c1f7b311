"""At start: each layer must hold the checkpoint's rows and columns where its shard says."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import is_dataclass
from typing import Any

import torch
from sglang.srt.layers.parameter import ModelWeightParameter
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase

from moelora_patches.base_copies import are_equal, own_tokens
from moelora_patches.layout_probe.checkpoint import Matrix, matrices_of, still_holds, vectors_of
from moelora_patches.layout_probe.model_copy import ModelCopy, weight_name
from moelora_patches.layout_probe.placement import Placement, Probe, Source, Unplain
from moelora_patches.sglang.layers.linears import Bare, Linear
from moelora_patches.sglang.layers.support import is_swept
from moelora_patches.sglang.worker.expert_layouts import verdicts_on_experts
from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.errors import AdapterError

_CHANGED = "SGLang reorders or changes its weight as it loads it"
_UNKNOWN = "moelora cannot tell how SGLang lays out its weight"


def _has_state(value: Any) -> bool:
    """DeepSeek's loader keeps half of a merged weight in a dataclass, until the next update."""
    is_of_a_model = type(value).__module__.startswith("sglang.srt.models")
    return isinstance(value, QuantizeMethodBase) or (is_of_a_model and is_dataclass(value))


def _own_sources(layer: Linear | Bare) -> list[Source]:
    """For a checkpoint that has no plain matrix there. A k that also fills v comes after v."""
    whole, *parts = layer.layers()
    parameter = weight_name(layer.host) or "weight"
    own = parts[::-1] or [whole]
    return [Source(one.name, one.outputs or 0, one.inputs or 0, parameter) for one in own]


def _is_as_declared(layer: Linear | Bare, placement: Placement, model: RunningModel) -> bool | None:
    """Packs an adapter whose B holds its own row numbers. None if no adapter has such names."""
    firsts: dict[Source, int] = {}
    adapter: dict[str, LinearFactors] = {}
    for source, _ in placement.runs:
        first = firsts.setdefault(source, sum(one.outputs for one in firsts))
        b = torch.arange(first, first + source.outputs)[:, None]
        for name in model.names_for(source.module):
            adapter[name] = LinearFactors(torch.empty(1, 0), b, 1.0, source.module)
    if not adapter.keys() <= {layer.name, *layer.shard.parts}:
        return None
    try:
        packed = [b for _, (_, b) in sorted(layer.shard.entries(layer.name, adapter).items())]
    except AdapterError:
        return False
    loaded = torch.cat([rows + firsts[source] for source, rows in placement.runs])
    has_columns = placement.columns.tolist() == list(layer.shard.columns)
    return has_columns and torch.equal(torch.cat(packed).flatten(), loaded)


def _verdicts(
    probe: Probe,
    sources: Sequence[Source],
    layers: Sequence[Linear | Bare],
    model: RunningModel,
    matrices: Mapping[str, Matrix],
) -> dict[str, bool]:
    """For those of `layers` that `sources` settle."""
    placed = probe.place(sources, [one.host for one in layers]) if sources and layers else {}
    found: dict[str, bool | None] = {}
    for layer in layers:
        if isinstance(placement := placed.get(layer.host), Placement):
            is_kept = not matrices or still_holds(layer.host, placement, matrices)
            found[layer.name] = is_kept and _is_as_declared(layer, placement, model)
        elif placement is Unplain:
            found[layer.name] = False
    return {name: verdict for name, verdict in found.items() if verdict is not None}


def held_as_saved(
    model: RunningModel, matrices: Mapping[str, Matrix], vectors: Mapping[str, torch.Tensor]
) -> dict[str, bool]:
    """For the norms and the two ends, which take the checkpoint's values in its order."""
    found = {}
    for module, vector in vectors.items():
        if norm := model.norms.get(name := model.names_for(module)[0]):
            found[name] = are_equal(vector, norm.host.weight.detach())
    by_standard_name = {standard_name(saved): saved for saved in matrices}
    for name, end in model.ends.items():
        if saved := by_standard_name.get("embed_tokens" if model.is_tied else standard_name(name)):
            tokens, matrix = own_tokens(end.host), matrices[saved]
            rows = torch.arange(matrix.outputs)[tokens.start : tokens.stop]
            runs = [(Source(saved, matrix.outputs, matrix.inputs), rows)]
            placement = Placement(runs, torch.arange(matrix.inputs))
            found[name] = still_holds(end.host, placement, matrices)
    return found


def causes(verdicts: Mapping[str, bool], to_confirm: Iterable[str]) -> dict[str, str]:
    """For the layers that are wrong, and for those of `to_confirm` that have no verdict."""
    unknown = {name: _UNKNOWN for name in to_confirm if name not in verdicts}
    return unknown | {name: _CHANGED for name, is_right in verdicts.items() if not is_right}


def find_faults(host_model: Any, model: RunningModel, deferred: Set[str]) -> dict[str, str]:
    """By layer. What the probe cannot reach is served only if the sweep has passed the model."""
    of_experts = verdicts_on_experts(host_model, model)  # first: it stops watching the loader
    # It would only derive tensors from the probe's, gigabytes of them for latent attention.
    copy = ModelCopy(host_model, ModelWeightParameter, _has_state, ["post_load_weights"])
    probe, matrices = Probe(copy, torch.device("cpu")), matrices_of(host_model)
    layers = [one for one in model.linears.values() if weight_name(one.host)]
    sources = [Source(name, one.outputs, one.inputs) for name, one in matrices.items()]
    plain = [one for one in layers if weight_name(one.host) == "weight"]
    verdicts = _verdicts(probe, sources, plain, model, matrices)
    unsure = [one for one in layers if one.name not in verdicts]
    sources = [source for one in unsure for source in _own_sources(one)]
    verdicts |= _verdicts(probe, sources, unsure, model, {})
    vectors = vectors_of(host_model)
    if is_swept(host_model):
        return causes(verdicts, ())
    verdicts |= held_as_saved(model, matrices, vectors) | of_experts
    return causes(verdicts, {*model.others, *model.experts} - deferred)
