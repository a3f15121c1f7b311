"""A base model known only by its config, under the names that transformers gives its modules."""

from typing import Any

import torch

from moelora_kernels.moe.layer import Activation
from moelora_plugin.adapters.base_model import (
    ExpertLayer,
    LinearLayer,
    embedding_layer,
    is_router,
    norm_layer,
    refused_extras,
    spans_vocabulary,
    unknown_layer,
)
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.module_names import by_standard_name, standard_name
from moelora_plugin.commands.skeleton import build_skeleton, model_source


def _is_stack(parameter: object) -> bool:
    return isinstance(parameter, torch.Tensor) and parameter.ndim == 3


def _holds_experts(module: torch.nn.Module) -> bool:
    first = getattr(module, "gate_up_proj", getattr(module, "up_proj", None))
    return _is_stack(first) and _is_stack(getattr(module, "down_proj", None))


def is_transposed(experts: Any) -> bool:
    """Whether they are stored as [E, in, out]. Llama 4's are, with no flag that says so."""
    if not hasattr(experts, "gate_up_proj"):
        return getattr(experts, "is_transposed", False)
    return experts.gate_up_proj.shape[1] != 2 * experts.down_proj.shape[2]


def _geometry(experts: Any, family: str) -> ExpertGeometry:
    down = experts.down_proj.mT if is_transposed(experts) else experts.down_proj
    # Reading needs only the order of the rows, not the function applied to them.
    activation = Activation(
        gated=hasattr(experts, "gate_up_proj"),
        interleaved=not getattr(experts, "is_concatenated", True),
    )
    count, hidden, width = down.shape
    return ExpertGeometry(count, hidden, width, activation, family)


def _linear_layer(name: str, module: Any) -> LinearLayer:
    if module.weight.ndim == 1:
        return norm_layer(name, len(module.weight))
    rows, columns = module.weight.shape
    if isinstance(module, torch.nn.Embedding):
        return embedding_layer(name, rows, columns)
    takes_weight = is_router(name, rows) or standard_name(name) == "lm_head"
    refused = refused_extras(getattr(module, "bias", None) is not None, takes_weight)
    return LinearLayer(name, columns, rows, refused=refused)


def _takes_adapters(module: torch.nn.Module) -> bool:
    dimensions = getattr(getattr(module, "weight", None), "ndim", 0)
    return dimensions == 2 or (dimensions == 1 and type(module).__name__.endswith("RMSNorm"))


class ConfigModel:
    def __init__(self, name: str, asker: str = "--model") -> None:
        """`name` is a folder or a hub id. Errors name `asker`, the flag or command that took it."""
        self.source = model_source(name)
        self.skeleton = build_skeleton(self.source, asker)
        self.config = self.skeleton.config
        self.family: str = self.config.model_type
        self.is_tied: bool = getattr(self.config, "tie_word_embeddings", False)
        self.is_tied &= hasattr(self.skeleton, "lm_head")
        modules = self._modules = dict(self.skeleton.named_modules())
        self._experts = {  # by the block around each
            name.rpartition(".")[0]: ExpertLayer(name, _geometry(module, self.family))
            for name, module in modules.items()
            if _holds_experts(module)
        }
        self.geometries = {layer.name: layer.geometry for layer in self._experts.values()}
        self._linears = {
            name: _linear_layer(name, module)
            for name, module in modules.items()
            if _takes_adapters(module)
        }
        self._blocks_by_standard_name = by_standard_name([*self._experts])
        self._linears_by_standard_name = by_standard_name([*self._linears])

    def expert_layer(self, saved_block: str) -> ExpertLayer:
        block = self._blocks_by_standard_name.get(standard_name(saved_block) or "", saved_block)
        if block not in self._experts:
            raise unknown_layer(f"{saved_block}.experts")
        return self._experts[block]

    def linear_layer(self, saved: str) -> LinearLayer:
        if (name := self.own_name(saved)) not in self._linears:
            raise unknown_layer(saved)
        return self._linears[name]

    def own_name(self, saved: str) -> str:
        return self._linears_by_standard_name.get(standard_name(saved) or "", saved)

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        """By its shape. The engine compares the values."""
        held = getattr(self._modules.get(name := self.own_name(saved)), leaf, None)
        if not isinstance(held, torch.Tensor):
            return False
        if leaf == "weight" and name in self._linears and self._linears[name].has_vocabulary:
            return spans_vocabulary(tensor.shape, held.shape)
        return tensor.shape == held.shape

    def is_bare_parameter(self, name: str) -> bool:
        """Whether PEFT can reach this linear layer only by its weight, as with most routers."""
        module = self.skeleton.get_submodule(name)
        # Llama 4's router is a Linear whose forward also routes.
        is_linear = type(module).forward is torch.nn.Linear.forward
        return not is_linear and not isinstance(module, torch.nn.Embedding)
