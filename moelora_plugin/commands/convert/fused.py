"""Write PEFT's `target_parameters` layout, under the names of transformers 5."""

import torch

from moelora_kernels.table import Target
from moelora_plugin.adapters.canonical import ExpertGeometry, Factors, LinearFactors
from moelora_plugin.commands.config_model import ConfigModel, is_transposed
from moelora_plugin.commands.convert.padding import Padded, padded, unchanged
from moelora_plugin.commands.convert.peft_file import PeftFile
from moelora_plugin.errors import AdapterError


def _at_scale(stack: Padded, scale: float) -> torch.Tensor:
    """B for one `scale` in all experts: in its own dtype if that is exact, else in float32."""
    if all(own == scale for own in stack.scales):
        return stack.b
    ratios = torch.tensor(stack.scales, dtype=torch.float64) / scale
    exact = stack.b.double() * ratios[:, None, None]
    narrow = exact.to(stack.b.dtype)
    return narrow if torch.equal(narrow.double(), exact) else exact.float()


def _one_scale(*stacks: Padded) -> float:
    return next((scale for stack in stacks for scale in stack.scales if scale), 0.0)


def _single(stack: Padded | None) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    if stack is None:
        return None
    scale = _one_scale(stack)
    return stack.a, _at_scale(stack, scale), scale


def _gate_up(
    layer: list[Factors], geometry: ExpertGeometry
) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    gate, up = padded(layer, Target.GATE, geometry), padded(layer, Target.UP, geometry)
    if not (present := gate or up):
        return None
    # Zeros in B need no A of their own.
    absent = Padded(present.a, unchanged(present, Target.UP, geometry).b, present.scales)
    gate, up = gate or absent, up or absent
    scale = _one_scale(gate, up)
    a, gate_b, up_b = gate.a, _at_scale(gate, scale), _at_scale(up, scale)
    if not torch.equal(gate.a, up.a):  # the ranks are joined, and B is block-diagonal
        a = torch.cat([gate.a, up.a], 1)
        gate_b = torch.nn.functional.pad(gate_b, (0, up.a.shape[1]))
        up_b = torch.nn.functional.pad(up_b, (gate.a.shape[1], 0))
    b = torch.stack([gate_b, up_b], 2 if geometry.activation.interleaved else 1)
    return a, b.flatten(1, 2), scale


def saved_name(name: str, model: ConfigModel) -> str:
    return name


def write_experts(file: PeftFile, name: str, layer: list[Factors], model: ConfigModel) -> None:
    if layer[0].magnitudes:
        raise AdapterError("PEFT has no DoRA for fused experts. Convert it --to per-expert.")
    geometry, module = model.geometries[name], model.skeleton.get_submodule(name)
    parameters = {"down_proj": _single(padded(layer, Target.DOWN, geometry))}
    if geometry.activation.gated:
        parameters["gate_up_proj"] = _gate_up(layer, geometry)
    else:
        parameters["up_proj"] = _single(padded(layer, Target.UP, geometry))
    # PEFT takes experts for [E, out, in] unless a flag says otherwise.
    is_swapped = is_transposed(module) != getattr(module, "is_transposed", False)
    wrapper = name  # down wraps the other one
    for parameter, stack in parameters.items():
        if stack:
            a, b, scale = stack
            a, b = (b.mT, a.mT) if is_swapped else (a, b)
            rank, rank_major = a.shape[1], b.permute(1, 2, 0).flatten(1)
            path = f"{name}.{parameter}"
            file.add_parameter(path, wrapper, a.flatten(0, 1), rank_major, rank, scale)
            wrapper += ".base_layer"


def write_linears(file: PeftFile, name: str, factors: LinearFactors, model: ConfigModel) -> None:
    a, b, scale = factors.a, factors.b, factors.scale
    if model.is_bare_parameter(name):
        file.add_parameter(f"{name}.weight", name, a, b, factors.rank, scale)
    else:
        file.add_module(name, a, b, scale, factors.is_embedding)
