"""Add an adapter's changes, as moelora reads them, to the weights of a transformers model."""

from typing import Any

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.commands.config_model import ConfigModel, is_transposed


def _expert_weights(experts: Any, name: str, model: ConfigModel) -> dict[Target, torch.Tensor]:
    """Views, as [experts, out, in]."""
    activation = model.geometries[name].activation
    first, down = experts.gate_up_proj if activation.gated else experts.up_proj, experts.down_proj
    if is_transposed(experts):
        first, down = first.mT, down.mT
    return dict(zip(Target, (*activation.split(first.data, 1), down.data), strict=True))


@torch.no_grad()
def merge(loaded: Any, adapter: Adapter, model: ConfigModel) -> Any:
    for name, layer in adapter.experts.items():
        weights = _expert_weights(loaded.get_submodule(name), name, model)
        for factors in layer:
            for index, expert in enumerate(factors.experts):
                a, b = factors.pair(index)
                weights[factors.target][expert] += factors.scale * b.float() @ a.float()
    for name, pair in adapter.linears.items():
        module, change = loaded.get_submodule(name), pair.scale * pair.b.float() @ pair.a.float()
        changed = module.weight + (change.T if pair.is_embedding else change)
        # A new parameter, since the embeddings and lm_head may share the old one.
        module.weight = torch.nn.Parameter(changed.to(module.weight.dtype))
    return loaded
