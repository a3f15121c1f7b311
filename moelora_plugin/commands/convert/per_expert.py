"""Write one module for each expert, under the names of transformers 4 and stock vLLM."""

import re

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import Extras, Factors, LinearFactors
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.convert.padding import padded, unchanged
from moelora_plugin.commands.convert.peft_file import PeftFile

_LIKE_MIXTRAL = ("mixtral", "minimax_m2", "phimoe")
_NUMBERED = {Target.GATE: "w1", Target.UP: "w3", Target.DOWN: "w2"}


def saved_name(name: str, model: ConfigModel) -> str:
    if model.family in _LIKE_MIXTRAL:
        name = name.replace(".mlp.", ".block_sparse_moe.")
    return re.sub(r"(?<=\.block_sparse_moe\.)router$", "gate", name)


def _projection(target: Target, model: ConfigModel) -> str:
    return _NUMBERED[target] if model.family in _LIKE_MIXTRAL else f"{target.name.lower()}_proj"


def _write_with_dora(file: PeftFile, name: str, factors: Factors, model: ConfigModel) -> None:
    """With no padding, for which there would be no magnitudes."""
    for index, magnitude in enumerate(factors.magnitudes or ()):
        module = f"{name}.{factors.experts[index]}.{_projection(factors.target, model)}"
        pair = LinearFactors(*factors.pair(index), factors.scale, module, extras=Extras(magnitude))
        file.add_module(module, pair.a, pair.b, pair.scale)
        file.add_extras(module, pair)


def write_experts(file: PeftFile, name: str, layer: list[Factors], model: ConfigModel) -> None:
    """Stock vLLM needs every projection of every expert, and one rank for each projection."""
    geometry, name = model.geometries[name], saved_name(name, model)
    if layer[0].magnitudes:
        for factors in layer:
            _write_with_dora(file, name, factors, model)
        return
    targets = Target if geometry.activation.gated else (Target.UP, Target.DOWN)
    stacks = {target: padded(layer, target, geometry) for target in targets}
    smallest = min(filter(None, stacks.values()), key=lambda stack: stack.a.shape[1])
    for target, stack in stacks.items():
        stack = stack or unchanged(smallest, target, geometry)
        for expert, scale in enumerate(stack.scales):
            module = f"{name}.{expert}.{_projection(target, model)}"
            file.add_module(module, stack.a[expert], stack.b[expert], scale)


def write_linears(file: PeftFile, name: str, factors: LinearFactors, model: ConfigModel) -> None:
    name = saved_name(name, model)
    file.add_module(name, factors.a, factors.b, factors.scale, factors.is_embedding)
