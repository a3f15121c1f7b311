"""Read the factors of layers other than routed experts."""

from collections import defaultdict
from dataclasses import replace

import torch

from moelora_plugin.adapters.base_model import (
    BaseModel,
    LinearLayer,
    spans_vocabulary,
    unknown_layer,
)
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.formats.interface import Findings
from moelora_plugin.adapters.formats.writers import has_inklings_rows
from moelora_plugin.adapters.tensor_keys import ABSENT, SavedModule, half_a_module
from moelora_plugin.errors import AdapterError

# Projections that Tinker trains in parts, from the first row down. Mamba's last rows stay base.
_SPLIT = {
    "linear_attn.in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "mixer.in_proj": ("gate_proj", "x_proj"),
}


def _factors(module: SavedModule, config: PeftConfig) -> LinearFactors:
    a, b = module.a, module.b
    if a is ABSENT or b is ABSENT:
        raise half_a_module(module)
    if a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[1]:
        raise AdapterError(f"{module.describe()} is no pair of factors. Save the adapter again.")
    # For a targeted parameter, such as a router's, patterns match the parameter's path.
    parameter = f"{module.name}.weight"
    path = parameter if config.targets_parameter(parameter) else module.name
    return LinearFactors(a, b, config.scale(path, a.shape[0]), module.name, module.is_embedding)


def _joined(name: str, parts: list[LinearFactors], model: BaseModel) -> LinearFactors:
    if len({part.a.shape[1] for part in parts}) > 1:
        raise AdapterError(f"The parts of {name!r} differ in input size. Save the adapter again.")
    scaled = [part.b.float() * part.scale for part in parts]
    if all(torch.equal(part.a, parts[0].a) for part in parts[1:]):
        a, b = parts[0].a, torch.cat(scaled)
    else:
        a, b = torch.cat([part.a for part in parts]), torch.block_diag(*scaled)
    layer = model.linear_layer(name)
    if isinstance(layer, LinearLayer) and layer.outputs and name.endswith(".mixer.in_proj"):
        b = torch.nn.functional.pad(b, (0, 0, 0, max(0, layer.outputs - len(b))))
    sizes = tuple(len(part.b) for part in parts)
    is_sliced = isinstance(layer, LinearLayer) and layer.slices[: len(sizes)] == sizes
    return LinearFactors(a, b, 1.0, name, pieces=tuple(parts) if is_sliced else ())


def read_linears(
    modules: list[SavedModule], model: BaseModel, config: PeftConfig, findings: Findings
) -> list[LinearFactors]:
    """Under the file's names, except that a projection trained in parts is joined."""
    siblings: dict[str, dict[str, LinearFactors]] = defaultdict(dict)
    for module in modules:
        parent, _, leaf = module.name.rpartition(".")
        if leaf in siblings[parent]:
            raise AdapterError(f"{module.name!r} has two kinds of factors. Remove one.")
        siblings[parent][leaf] = _factors(module, config)
    joined = []
    for parent, children in siblings.items():
        for whole, leaves in _SPLIT.items():
            owner, _, leaf = whole.partition(".")
            if parent.endswith(f".{owner}") and all(part in children for part in leaves):
                parts = [children.pop(part) for part in leaves]
                joined.append(_joined(f"{parent}.{leaf}", parts, model))
                findings.layout("split projections", f"{', '.join(leaves)} make up {whole}")
    return [*(one for children in siblings.values() for one in children.values()), *joined]


def _with_whole_vocabulary(factors: LinearFactors, layer: LinearLayer) -> LinearFactors:
    """Zeros for the tokens that the trainer had cut off."""
    rank, pad = factors.rank, torch.nn.functional.pad
    inputs, outputs = layer.inputs or 0, layer.outputs or 0
    if layer.is_embedding and spans_vocabulary(factors.a.T.shape, (inputs, rank)):
        return replace(factors, a=pad(factors.a, (0, inputs - factors.a.shape[1])))
    if (
        layer.has_vocabulary
        and not layer.is_embedding
        and spans_vocabulary(factors.b.shape, (outputs, rank))
    ):
        return replace(factors, b=pad(factors.b, (0, 0, 0, outputs - len(factors.b))))
    return factors


def fitted(factors: LinearFactors, layer: LinearLayer) -> LinearFactors:
    if layer.is_norm:
        raise unknown_layer(factors.source)
    factors = _with_whole_vocabulary(factors, layer)
    inputs, outputs = factors.a.shape[1], factors.b.shape[0]
    if layer.inputs not in (None, inputs) or layer.outputs not in (None, outputs):
        raise AdapterError(
            f"{factors.source!r} maps {inputs} to {outputs}, but this model's layer maps "
            f"{layer.inputs} to {layer.outputs}. Serve the base model that it was trained on."
        )
    if factors.is_embedding != layer.is_embedding:
        wanted = "lora_embedding_A and _B" if layer.is_embedding else "lora_A and lora_B"
        raise AdapterError(f"{factors.source!r} needs {wanted}. Save the adapter with PEFT.")
    return factors


def in_row_order(factors: LinearFactors, is_interleaved: bool, config: PeftConfig) -> LinearFactors:
    """A fused gate and up, with its extras, as the layer holds them."""
    if has_inklings_rows(config, factors.source) == is_interleaved:
        return factors
    saved = torch.arange(len(factors.b)).view((2, -1) if is_interleaved else (-1, 2))
    order, extras = saved.T.flatten(), factors.extras
    vectors = {kind: getattr(extras, kind)[order] for kind in extras.kinds}
    return replace(factors, b=factors.b[order], extras=replace(extras, **vectors))
