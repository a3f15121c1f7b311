"""Outside the sweep: each layer of experts must hold the checkpoint as its shard says.

Samples of the checkpoint are compared with the weights. Quantised ones are repacked, so there the
model must have handed each tensor to FusedMoE as it was saved, as the right expert and projection.
"""

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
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
    **dict.fromkeys(("gate_up_proj", "input_linear", "w13"), (Target.GATE, Target.UP)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), (Target.DOWN,)),
}
_NAME = re.compile(
    r"(?P<block>.+?)(?:\.experts(?:\.(?P<expert>[0-9]+))?|(?P<shared>\.shared_experts?))?"
    rf"\.(?P<projection>{'|'.join(_TARGETS)})(?:\.(?P<leaf>\w+)|(?P<suffix>_\w+))?"
)


class _Part(NamedTuple):
    projection: str
    leaf: str  # such as weight, or weight_scale
    shape: tuple[int, ...]  # in one expert
    is_half: bool = False  # of a saved matrix with gate and up


_Samples = dict[_Part, dict[int, torch.Tensor]]  # and then by expert


@functools.cache
def _places(shape: tuple[int, ...]) -> list[torch.Tensor]:
    """Rows and columns, at random, since a reorder may leave every n-th in its place."""
    seed, numbers = torch.Generator().manual_seed(0), torch.arange(_SAMPLES, device="cpu")
    return [torch.randperm(size, generator=seed, device="cpu")[numbers % size] for size in shape]


def _matrices(stack: torch.Tensor) -> torch.Tensor:
    """An expert may have only a vector, or one scale."""
    return stack if stack.ndim == 3 else stack.reshape(len(stack), 1, -1)


def _note(
    samples: _Samples,
    projection: str,
    leaf: str,
    experts: Iterable[int],
    stack: torch.Tensor,
    is_half: bool = False,
) -> None:
    if stack.numel():
        stack = _matrices(stack.view(torch.uint8) if stack.itemsize == 1 else stack)
        part = _Part(projection, leaf, tuple(stack.shape[1:]), is_half)
        rows, columns = _places(part.shape)
        samples.setdefault(part, {}).update(
            zip(experts, stack[:, rows, columns].cpu(), strict=True)
        )


def _watch_loader(layer: Any, samples: _Samples) -> None:
    leaves = {id(one): name.partition("_")[2] for name, one in layer.named_parameters()}

    def load(
        param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        # Some methods keep the input scales of all ranks' experts.
        if (leaf := leaves.get(id(param), "")) != "input_scale":
            _note(samples, shard_id, leaf, [expert_id], loaded_weight[None])
        type(layer)._weight_loader_impl(
            layer, param, loaded_weight, weight_name, shard_id, expert_id
        )

    def copy(*, expert_data: torch.Tensor, **given: Any) -> None:
        """The parameters already hold `weight_loader_fused`, which passes its stacks on here."""
        for name, one in layer.named_parameters():
            if one.ndim == expert_data.ndim == 3 and one.data_ptr() == expert_data.data_ptr():
                stack = given["loaded_weight"]
                _note(samples, given["shard_id"], name.partition("_")[2], range(len(stack)), stack)
        type(layer)._load_model_weight_or_group_weight_scale(
            layer, expert_data=expert_data, **given
        )

    layer._weight_loader_impl, layer._load_model_weight_or_group_weight_scale = load, copy


def _targets(experts: Experts, projection: str) -> tuple[Target, ...]:
    targets = _TARGETS[projection]
    return targets if experts.shard.gated or Target.DOWN in targets else (Target.UP,)


def _shape(experts: Experts, projection: str) -> tuple[int, int]:
    targets = _targets(experts, projection)
    inputs, outputs = experts.geometry.sizes(targets[0])
    return outputs * len(targets), inputs


def _are_held(experts: Experts, part: _Part, samples: Mapping[int, torch.Tensor]) -> bool:
    base, geometry = experts.base_weights, experts.geometry
    targets, (rows, columns) = _targets(experts, part.projection), _places(part.shape)
    assert base is not None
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


def _were_handed(experts: Experts, saved: _Samples, handed: _Samples) -> bool | None:
    # FusedMoE puts the gate first if it gets gate and up apart, and else keeps their order.
    is_whole = any(part.projection == "w13" for part in handed)
    if experts.host.use_presharded_weights or is_whole != experts.geometry.activation.interleaved:
        return None
    alike = defaultdict[Any, dict[int, torch.Tensor]](dict)
    for part, samples in saved.items():
        alike[_targets(experts, part.projection), part.leaf, part.shape] |= samples
    pairs = [
        (one, alike[_targets(experts, part.projection), part.leaf, part.shape].get(expert))
        for part, samples in handed.items()
        for expert, one in samples.items()
    ]
    known = [(one, theirs) for one, theirs in pairs if theirs is not None]
    return all(torch.equal(*pair) for pair in known) if len(known) == len(pairs) else None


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
        checked = {p: one for p, one in saved.items() if p.leaf == "weight" and not p.is_half}
        if any(part.shape != _shape(experts, part.projection) for part in checked):
            return None
        if not all(_are_held(experts, *pair) for pair in checked.items()):
            return False
    else:
        if not (verdict := _were_handed(experts, saved, handed)):
            return verdict
        checked = handed
    covered = {
        (target, expert)
        for part, samples in checked.items()
        for target in _targets(experts, part.projection)
        for expert in samples
        if part.leaf in _WEIGHTS
    }
    return len(covered) == len(local) * (2 + experts.shard.gated) or None


class ExpertSamples:
    """Of the weights that one model has been given."""

    def __init__(self, host_model: Any) -> None:
        layers = [one for one in host_model.modules() if type(one) is FusedMoE]
        self._stack_sizes = {one.num_experts - one.num_fused_shared_experts for one in layers}
        # By the checkpoint's MoE block: as saved, and with its stacks transposed.
        self._saved: dict[str, tuple[_Samples, _Samples]] = {}
        # By quantised FusedMoE, with its own numbers of experts.
        self._handed: dict[Any, _Samples] = {
            one: {} for one in layers if one.quant_config is not None
        }

    def watch_loaders(self) -> None:
        for layer, samples in self._handed.items():
            _watch_loader(layer, samples)

    def stop_watching(self) -> None:
        for layer in self._handed:
            del layer._weight_loader_impl, layer._load_model_weight_or_group_weight_scale

    def noting(self, weights: Iterable[Any]) -> Iterator[Any]:
        for name, weight in weights:
            if self._stack_sizes and weight.numel() and (match := _NAME.fullmatch(name)):
                self._note_saved(match, weight)
            yield name, weight

    def _note_saved(self, match: re.Match[str], tensor: torch.Tensor) -> None:
        if match["expert"] or match["shared"]:
            experts, views = [int(match["expert"] or _SHARED)], [_matrices(tensor[None])]
        elif 0 < tensor.ndim <= 3 and len(tensor) in self._stack_sizes:
            experts = [*range(len(tensor))]
            views = [_matrices(tensor), *([tensor.mT] if tensor.ndim == 3 else [])]
        else:
            return
        projection, leaf = match["projection"], match["leaf"] or f"weight{match['suffix'] or ''}"
        taken: list[_Samples] = [{} for _ in views]
        for samples, stack in zip(taken, views, strict=True):
            _note(samples, projection, leaf, experts, stack)
            if self._handed and _TARGETS[projection][1:]:
                for half, rows in zip(("w1", "w3"), stack.tensor_split(2, 1), strict=True):
                    _note(samples, half, leaf, experts, rows, is_half=True)
        both = self._saved.setdefault(match["block"], ({}, {}))
        for kept, samples in zip(both, (taken[0], taken[-1]), strict=True):
            for part, by_expert in samples.items():
                kept.setdefault(part, {}).update(by_expert)

    def verdicts(self, model: RunningModel, wanted: Container[str]) -> dict[str, bool]:
        """For the layers that the samples settle. Their geometry learns how they were saved."""
        verdicts = {}
        for block, readings in self._saved.items():
            if (name := model.experts_in(block)) is None or name not in wanted:
                continue
            experts = model.experts[name]
            handed = self._handed.get(experts.host, {})
            for is_transposed, saved in zip((False, True), readings, strict=True):
                if (verdict := _verdict(experts, saved, handed)) is not None:
                    verdicts[name] = verdict
                if verdict:
                    geometry = replace(experts.geometry, may_be_saved_inputs_first=is_transposed)
                    experts.geometry = geometry
                    break
        return verdicts


_at_start: "weakref.WeakKeyDictionary[Any, ExpertSamples]" = weakref.WeakKeyDictionary()


def decorate_all_weights(host_weights: HostMethod) -> HostMethod:
    @functools.wraps(host_weights)
    def get_all_weights(loader: Any, model_config: Any, model: Any) -> Iterator[Any]:
        weights = host_weights(loader, model_config, model)
        if get_lora().enable_lora and not (model_config.is_draft_model or is_swept(model)):
            samples = _at_start[model] = ExpertSamples(model)
            samples.watch_loaders()
            weights = samples.noting(weights)
        yield from weights

    return get_all_weights


def verdicts_on_experts(host_model: Any, model: RunningModel) -> dict[str, bool]:
    """For the layers that the checkpoint settles."""
    if (samples := _at_start.pop(host_model, None)) is None:
        return {}
    samples.stop_watching()
    return samples.verdicts(model, model.experts)
