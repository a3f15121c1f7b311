"""A stand-in for an unknown base model, with the sizes that an adapter's own tensors suggest."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moelora_kernels.moe.layer import Activation
from moelora_plugin.adapters.base_model import (
    ExpertLayer,
    LinearLayer,
    is_router,
    norm_layer,
    refused_extras,
)
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.expert_factors import read_layer
from moelora_plugin.adapters.formats import writers
from moelora_plugin.adapters.formats.interface import Context, Findings
from moelora_plugin.adapters.formats.peft_fused import PeftFused
from moelora_plugin.adapters.formats.projections import FUSED, PROJECTION
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.adapters.tensor_keys import SavedModule, sort_tensors
from moelora_plugin.errors import AdapterError


def _family(fields: Mapping[str, Any]) -> str:
    """GptOssForCausalLM gives gpt_oss, if PEFT recorded the class."""
    origin = fields.get("auto_mapping")
    name = str(origin.get("base_model_class", "")) if isinstance(origin, dict) else ""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.partition("For")[0]).lower()


def _size(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim >= 2 else 0


class GuessedModel:
    """Has every layer that the adapter names."""

    is_tied = False

    def __init__(self, saved: SavedAdapter) -> None:
        self._config, found = PeftConfig(saved.fields), sort_tensors(saved.tensors)
        self._family, self._blocks = _family(saved.fields), found.experts
        self._embeddings = {module.name for module in found.linears if module.is_embedding}
        weights = {name: one["weight"] for name, one in found.others.items() if "weight" in one}
        self._norms = {name: len(one) for name, one in weights.items() if one.ndim == 1}
        modules = [module for block in self._blocks.values() for module in block]
        # Only fused keys leave open which projection a tensor is for, and which way round.
        self.may_misread = any(map(PeftFused().claims, modules))
        self._experts = max(map(self._least_experts, modules), default=1)
        self.geometries: dict[str, ExpertGeometry] = {}

    def _projection(self, module: SavedModule) -> str:
        if named := re.search(PROJECTION, module.local_name):
            return named[0]
        targeted = {name.rpartition(".")[2] for name in self._config.target_parameters}
        is_outer = module.local_name == "experts" and (
            len(self._blocks[module.block]) > 1 or targeted.isdisjoint((FUSED, "up_proj"))
        )
        if is_outer or module.local_name == "output_linear":
            return "down_proj"
        return "up_proj" if module.block.endswith("mixer") else FUSED

    def _least_experts(self, module: SavedModule) -> int:
        if number := re.search(r"\.([0-9]{1,5})(?:\.|$)", module.local_name):
            return int(number[1]) + 1
        if PeftFused().claims(module):
            rank = self._config.rank_of(f"{module.block}.experts.{self._projection(module)}")
            return max(1, len(module.a) // rank)
        return max(_size(module.a, 0), _size(module.b, 0), 1)

    def _candidates(self, block: str) -> Iterator[ExpertGeometry]:
        modules, config = self._blocks[block], self._config
        verdict = writers.declared_orientation(config)
        verdict = verdict or writers.versioned_orientation(config, self._family)
        likely = bool(verdict and verdict.value)
        for is_swapped in (likely, not likely):
            hidden = width = 0
            for module in modules:
                sizes = _size(module.a, -1), _size(module.b, -2)
                projection = self._projection(module)
                is_down = projection in ("down_proj", "w2")
                if is_down != (is_swapped and PeftFused().claims(module)):
                    sizes = sizes[::-1]
                hidden = hidden or sizes[0]
                width = width or sizes[1] // (2 if projection == FUSED else 1)
            activation = Activation(gated=not block.endswith("mixer"))
            yield ExpertGeometry(self._experts, hidden, width, activation, self._family)

    def _geometry(self, block: str) -> ExpertGeometry:
        candidates = list(self._candidates(block))
        for geometry in dict.fromkeys(candidates) if self.may_misread else ():
            with contextlib.suppress(AdapterError):
                read_layer(self._blocks[block], Context(geometry, self._config, Findings()))
                return geometry
        return candidates[0]

    def expert_layer(self, saved_block: str) -> ExpertLayer:
        name = f"{saved_block}.experts"
        self.geometries[name] = self._geometry(saved_block)
        return ExpertLayer(name, self.geometries[name])

    def linear_layer(self, saved: str) -> LinearLayer:
        if (size := self._norms.get(saved)) is not None:
            return norm_layer(saved, size)
        is_embedding = saved in self._embeddings or standard_name(saved) == "embed_tokens"
        takes_weight = is_embedding or is_router(saved, 0) or standard_name(saved) == "lm_head"
        return LinearLayer(saved, None, None, is_embedding, (), refused_extras(True, takes_weight))

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        return True
