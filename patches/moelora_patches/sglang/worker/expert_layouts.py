"""At start, outside the sweep: each layer of experts must hold the checkpoint as its shard says.

Samples of the checkpoint are compared with the weights. Quantised ones are repacked, so there the
model must have handed each tensor to FusedMoE as it was saved, as the right expert and projection.
"""

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_lora

from moelora_kernels.table import Target
from moelora_patches.patching import HostMethod
from moelora_patches.sglang.layers.experts import Experts
from moelora_patches.sglang.layers.support import is_swept
from moelora_patches.sglang.worker.running_model import RunningModel

_SAMPLES = 256  # of each matrix
_SHARED = -1  # in place of an expert's number
_WEIGHTS = "weight", "weight_packed", "qweight"
_TARGETS = {
    **dict.fromkeys(("gate_proj", "w1"), (Target.GATE,)),
    **dict.fromkeys(("up_proj", "w3"), (Target.UP,)),
    **dict.fromkeys(("gate_up_proj", "input_linear"), (Target.GATE, Target.UP)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), (Target.DOWN,)),
}
_NAME = re.compile(
    r"(?P<block>.+?)(?:\.experts(?:\.(?P<expert>[0-9]+))?|(?P<shared>\.shared_experts?))?"
    rf"\.(?P<projection>{'|'.join(_TARGETS)})(?:\.(?P<leaf>\w+))?"
)


class _Part(NamedTuple):
    projection: str
    leaf: str  # such as weight, or weight_scale
    shape: tuple[int, ...]  # in one expert


_Samples = dict[_Part, dict[int, torch.Tensor]]  # and then by expert


@dataclass
class _Notes:
    saved: dict[str, _Samples] = field(default_factory=dict)  # by the checkpoint's MoE block
    handed: dict[Any, _Samples] = field(default_factory=dict)  # by FusedMoE, with its own numbers


_by_model: "weakref.WeakKeyDictionary[Any, _Notes]" = weakref.WeakKeyDictionary()


@functools.cache
def _places(shape: tuple[int, ...]) -> list[torch.Tensor]:
    """Rows and columns, at random, since a reorder may leave every n-th in its place."""
    seed, numbers = torch.Generator().manual_seed(0), torch.arange(_SAMPLES, device="cpu")
    return [torch.randperm(size, generator=seed, device="cpu")[numbers % size] for size in shape]


def _note(samples: _Samples, projection: str, leaf: str, expert: int, tensor: torch.Tensor) -> None:
    matrix = torch.atleast_2d(tensor)
    if matrix.numel():
        matrix = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
        part = _Part(projection, leaf, tuple(matrix.shape))
        samples.setdefault(part, {})[expert] = matrix[*_places(part.shape)].cpu()


def _note_saved(notes: _Notes, name: str, tensor: torch.Tensor) -> None:
    if not (match := _NAME.fullmatch(name)):
        return
    if match["expert"] or match["shared"]:
        experts = {int(match["expert"] or _SHARED): tensor}
    else:
        experts = dict(enumerate(tensor)) if tensor.ndim == 3 else {}
    for expert, own in experts.items():
        samples = notes.saved.setdefault(match["block"], {})
        _note(samples, match["projection"], match["leaf"] or "weight", expert, own)


def _watch_loader(layer: Any, samples: _Samples) -> None:
    leaves = {id(one): name.partition("_")[2] for name, one in layer.named_parameters()}

    def load(
        param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        # Some methods keep the input scales of all ranks' experts.
        if (leaf := leaves.get(id(param), "")) != "input_scale":
            _note(samples, shard_id, leaf, expert_id, loaded_weight)
        type(layer)._weight_loader_impl(
            layer, param, loaded_weight, weight_name, shard_id, expert_id
        )

    layer._weight_loader_impl = load


def decorate_all_weights(host_weights: HostMethod) -> HostMethod:
    @functools.wraps(host_weights)
    def get_all_weights(loader: Any, model_config: Any, model: Any) -> Iterator[Any]:
        is_checked = get_lora().enable_lora and not (model_config.is_draft_model or is_swept(model))
        layers = [one for one in model.modules() if is_checked and type(one) is FusedMoE]
        notes = _by_model[model] = _Notes()
        for layer in layers:
            if layer.quant_config is not None:
                _watch_loader(layer, notes.handed.setdefault(layer, {}))
        for name, weight in host_weights(loader, model_config, model):
            if layers:
                _note_saved(notes, name, weight)
            yield name, weight

    return get_all_weights


def _targets(experts: Experts, projection: str) -> tuple[Target, ...]:
    targets = _TARGETS[projection]
    return targets if experts.shard.gated or Target.DOWN in targets else (Target.UP,)


def _are_held(experts: Experts, part: _Part, samples: Mapping[int, torch.Tensor]) -> bool:
    """A square matrix must be saved with its outputs first, as adapters are then read."""
    base, geometry = experts.base_weights, experts.geometry
    targets = _targets(experts, part.projection)
    assert base is not None
    inputs, outputs = geometry.sizes(targets[0])
    if part.shape not in (shape := (outputs * len(targets), inputs), shape[::-1]):
        return False
    rows, columns = _places(part.shape)[:: 1 if part.shape == shape else -1]
    is_down = Target.DOWN in targets
    weights, channels, hidden = (
        (base.down.mT, columns, rows) if is_down else (base.gate_up, rows, columns)
    )
    # For each of the checkpoint's channels, this rank's.
    own, split = torch.full((geometry.width * len(targets),), -1), geometry.activation.split
    for target in targets:
        saved, held = torch.arange(len(own)), torch.arange(weights.shape[1])
        saved = (split(saved, 0)[target] if targets[1:] else saved)[experts.shard.columns]
        held = split(held, 0)[target] if experts.shard.gated and not is_down else held
        own[saved] = held[: len(saved)]
    is_here, numbers = own[channels] >= 0, torch.tensor([*samples])[:, None]
    found = weights[numbers, own[channels][is_here], hidden[is_here]].cpu()
    expected = torch.stack([*samples.values()])[:, is_here].to(found.dtype)
    return bool(is_here.any()) and torch.equal(found, expected)


def _verdict(experts: Experts, saved: _Samples, handed: _Samples) -> bool | None:
    """None if the checkpoint, as far as its names are known, leaves something open."""
    local = dict(experts.shard.local_expert)
    if experts.has_shared_expert:
        local[_SHARED] = local.pop(experts.geometry.experts)
    saved = {
        part: own
        for part, samples in saved.items()
        if (own := {local[expert]: one for expert, one in samples.items() if expert in local})
    }
    if experts.shape.weights == "plain":
        checked = {part: samples for part, samples in saved.items() if part.leaf == "weight"}
        if not all(_are_held(experts, *pair) for pair in checked.items()):
            return False
    elif experts.host.use_presharded_weights:
        return None
    else:
        checked, alike = handed, defaultdict[Any, dict[int, torch.Tensor]](dict)
        for part, samples in saved.items():
            alike[_targets(experts, part.projection), *part[1:]] |= samples
        for part, samples in handed.items():
            theirs = alike[_targets(experts, part.projection), *part[1:]]
            if not theirs.keys() >= samples.keys():
                return None
            if not all(torch.equal(one, theirs[expert]) for expert, one in samples.items()):
                return False
    covered = {
        (target, expert)
        for part, samples in checked.items()
        for target in _targets(experts, part.projection)
        for expert in samples
        if part.leaf in _WEIGHTS
    }
    return len(covered) == len(local) * (2 + experts.shard.gated) or None


def verdicts_on_experts(host_model: Any, model: RunningModel) -> dict[str, bool]:
    """For the layers that the checkpoint settles."""
    notes, verdicts = _by_model.pop(host_model, _Notes()), {}
    for layer in notes.handed:
        del layer._weight_loader_impl
    for block, saved in notes.saved.items():
        if name := model.experts_in(block):
            experts = model.experts[name]
            verdict = _verdict(experts, saved, notes.handed.get(experts.host, {}))
            if verdict is not None:
                verdicts[name] = verdict
    return verdicts
