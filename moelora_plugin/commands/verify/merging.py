"""Add an adapter's changes, as moelora reads them, to the weights of a transformers model."""

from typing import Any

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.commands.config_model import ConfigModel, is_transposed


def _expert_weights(experts: Any, name: str, model: ConfigModel) -> dict[Target, torch.Tensor]:
    """Views, as [experts, out, in]."""
    activation = model.geometries[name].activation
    first, down = experts.gate_up_proj if activation.gated else experts.up_proj, experts.down_proj
    if is_transposed(experts):
        first, down = first.mT, down.mT
    return dict(zip(Target, (*activation.split(first.data, 1), down.data), strict=True))


def _merge_linear(module: Any, pair: LinearFactors) -> None:
    extras, dtype = pair.extras, module.weight.dtype
    weight = module.weight.to(torch.float32, copy=True)
    if extras.weight is not None:
        rows = slice(len(extras.weight)) if extras.tokens is None else extras.tokens
        weight[rows] = extras.weight.float()
    if pair.rank:
        change = pair.scale * pair.b.float() @ pair.a.float()
        weight += change.T if pair.is_embedding else change
    if extras.magnitude is not None:
        weight *= (extras.magnitude / weight.norm(dim=1))[:, None]
    if extras.weight is not None and extras.tokens is None and not pair.is_embedding:
        weight = weight[: len(extras.weight)]  # a head that was cut has no other tokens
    # New parameters, since the embeddings and lm_head may share the old one.
    module.weight = torch.nn.Parameter(weight.to(dtype))
    biases = [getattr(module, "bias", None) if extras.bias is None else extras.bias]
    biases += [] if extras.lora_bias is None else [pair.scale * extras.lora_bias]
    if present := [one.float() for one in biases if one is not None]:
        module.bias = torch.nn.Parameter(torch.stack(present).sum(0).to(dtype))


@torch.no_grad()
def merge(loaded: Any, adapter: Adapter, model: ConfigModel) -> Any:
    for (name, leaf), copy in adapter.copies.items():
        getattr(loaded.get_submodule(model.own_name(name)), leaf)[: len(copy)] = copy
    for name, layer in adapter.experts.items():
        weights = _expert_weights(loaded.get_submodule(name), name, model)
        for factors in layer:
            for index, expert in enumerate(factors.experts):
                a, b = factors.pair(index)
                weight = weights[factors.target][expert]
                weight += factors.scale * b.float() @ a.float()
                if factors.magnitudes:
                    weight *= (factors.magnitudes[index] / weight.float().norm(dim=1))[:, None]
    for name, pair in adapter.linears.items():
        _merge_linear(loaded.get_submodule(name), pair)
    return loaded
