"""Turn an adapter's expert tensors into the canonical form. Each is used, or named in an error."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors
from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool import RankLimits
from moelora_plugin.registry import plugin_manager

PEFT_PREFIX = "base_model.model."
# input_linear and output_linear are Granite's experts in older transformers.
_EXPERT_KEY = re.compile(r"(?P<block>.+?)\.(?P<rest>(?:experts|input_linear|output_linear)\..+)")
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


@dataclass(frozen=True)
class SavedModule:
    """A module's two tensors, as the file has them."""

    block: str  # the MoE block, such as model.layers.0.mlp
    local_name: str  # within the block, such as experts.3.up_proj
    a: torch.Tensor
    b: torch.Tensor

    @property
    def name(self) -> str:
        return f"{self.block}.{self.local_name}"


class ExpertFormat(Protocol):
    def claims(self, module: SavedModule) -> bool: ...

    def read(
        self, modules: list[SavedModule], geometry: ExpertGeometry, config: PeftConfig
    ) -> list[Factors]:
        """The factors of one layer, from all of its modules that this format claims."""


@dataclass
class SplitTensors:
    # Each MoE block's tensors, by their names within the block.
    experts: dict[str, dict[str, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    others: dict[str, torch.Tensor] = field(default_factory=dict)


def split_tensors(tensors: Mapping[str, torch.Tensor]) -> SplitTensors:
    split = SplitTensors()
    for key, tensor in tensors.items():
        if match := _EXPERT_KEY.fullmatch(key.removeprefix(PEFT_PREFIX)):
            split.experts[match["block"]][match["rest"]] = tensor
        else:
            split.others[key] = tensor
    return split


def _pair_up(block: str, tensors: Mapping[str, torch.Tensor]) -> list[SavedModule]:
    sides: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _FACTOR_KEY.fullmatch(key)
        if not match or not tensor.is_floating_point():
            raise AdapterError(
                f"{f'{block}.{key}'!r} is not a floating-point lora_A or lora_B weight. "
                "moelora serves plain LoRA; merge other changes into the base model."
            )
        sides[match["module"]][match["side"]] = tensor.detach()
    for name, found in sides.items():
        if len(found) == 1:
            raise AdapterError(
                f"{f'{block}.{name}'!r} has only its lora_{next(iter(found))}. "
                "Save the adapter again, whole."
            )
    return [SavedModule(block, name, found["A"], found["B"]) for name, found in sides.items()]


def _check_factors(all_factors: list[Factors], geometry: ExpertGeometry) -> None:
    taken: dict[tuple[Target, int], str] = {}
    for factors in all_factors:
        inputs, outputs = geometry.sizes(factors.target)
        a, b, counts = factors.a.shape, factors.b.shape, (1, len(factors.experts))
        fits = a[0] in counts and b[0] in counts and (a[2], *b[1:]) == (inputs, outputs, a[1])
        if not fits or max(factors.experts) >= geometry.experts:
            raise AdapterError(
                f"{factors.source!r} (A {tuple(a)}, B {tuple(b)}) does not fit this model's "
                f"{geometry.experts} experts, whose {factors.target.name.lower()} projection maps "
                f"{inputs} to {outputs}. Serve the base model that the adapter was trained on."
            )
        for expert in factors.experts:
            other = taken.setdefault((factors.target, expert), factors.source)
            if other != factors.source:
                raise AdapterError(
                    f"{other!r} and {factors.source!r} both adapt the same weight. Remove one."
                )


def read_layer(
    block: str, tensors: Mapping[str, torch.Tensor], geometry: ExpertGeometry, config: PeftConfig
) -> list[Factors]:
    """The factors of one MoE block, from the tensors that `split_tensors` gave it."""
    formats = [one for some in plugin_manager().hook.moelora_adapter_formats() for one in some]
    claimed: list[list[SavedModule]] = [[] for _ in formats]
    for module in _pair_up(block, tensors):
        index = next((i for i, one in enumerate(formats) if one.claims(module)), None)
        if index is None:
            raise AdapterError(
                f"{module.name!r} (A {tuple(module.a.shape)}, B {tuple(module.b.shape)}) is in no "
                "layout that moelora reads. Save the adapter with a current PEFT."
            )
        claimed[index].append(module)
    factors = [
        one
        for reader, modules in zip(formats, claimed, strict=True)
        if modules
        for one in reader.read(modules, geometry, config)
    ]
    _check_factors(factors, geometry)
    return factors


def check_ranks(all_factors: list[Factors], limits: RankLimits, flag: str) -> None:
    """`flag` is the host's option that sets `limits`."""
    gates = {id(factors.a) for factors in all_factors if factors.target is Target.GATE}
    ups = {id(factors.a) for factors in all_factors if factors.target is Target.UP}
    fused = gates & ups
    for factors in all_factors:
        limit = limits.fused_gate_up_rank if id(factors.a) in fused else limits.rank
        if factors.rank > limit:
            raise AdapterError(
                f"{factors.source!r} has rank {factors.rank}, above the {limit} that "
                f"{flag}={limits.rank} allows. Restart with a higher --{flag.replace('_', '-')}."
            )
