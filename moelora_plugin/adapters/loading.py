"""Read a whole adapter for a base model. Every weight that the model runs is applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moelora_plugin.adapters.base_model import BaseModel, ExpertLayer, LinearLayer, Unserved
from moelora_plugin.adapters.canonical import CanonicalAdapter, LinearFactors
from moelora_plugin.adapters.config.peft_config import PeftConfig
from moelora_plugin.adapters.expert_factors import read_layer
from moelora_plugin.adapters.extras import ExtrasReader, check_config_agrees
from moelora_plugin.adapters.formats.interface import Context, Findings
from moelora_plugin.adapters.linear_factors import fitted, in_row_order, read_linears
from moelora_plugin.adapters.module_names import is_draft_layer
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.tensor_keys import empty_factors, sort_tensors
from moelora_plugin.errors import AdapterError


@dataclass
class Adapter:
    """Under the base model's names. Its tensors still belong to the file, or to the caller."""

    experts: CanonicalAdapter = field(default_factory=dict)
    linears: dict[str, LinearFactors] = field(default_factory=dict)
    heads: dict[str, torch.Tensor] = field(default_factory=dict)  # such as score.weight
    # Copies of the base model's tensors, which change nothing: by saved module and name.
    copies: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)
    excluded: list[str] = field(default_factory=list)  # saved modules that the engine never runs
    findings: Findings = field(default_factory=Findings)


def _served_twice(saved: str, name: str) -> AdapterError:
    return AdapterError(f"{saved!r} is a second set of weights for {name!r}. Remove one.")


def read_adapter(
    fields: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    model: BaseModel,
    has_values: bool = True,
) -> Adapter:
    """Checks names, shapes and scales. Values are checked as they are converted for serving."""
    config = PeftConfig(fields)
    saved = sort_tensors(tensors, has_values)
    check_config_agrees(saved, config)
    adapter = Adapter(heads=saved.heads)

    for block, modules in saved.experts.items():
        give_way()
        experts = Unserved.EXCLUDED if is_draft_layer(block) else model.expert_layer(block)
        if isinstance(experts, ExpertLayer):
            if experts.name in adapter.experts:
                raise _served_twice(block, experts.name)
            if experts.geometry.activation.gated and f"{block}.experts.w3" in saved.placeholders:
                raise empty_factors(f"{block}.experts.w3")
            if config.uses_dora and experts.dora_fault:
                raise AdapterError(f"{block!r} has DoRA on routed experts. {experts.dora_fault}")
            context = Context(experts.geometry, config, adapter.findings)
            adapter.experts[experts.name] = read_layer(modules, context)
        elif experts is Unserved.EXCLUDED:
            adapter.excluded.append(f"{block}.experts")

    row_orders = {}
    for factors in read_linears(saved.linears, model, config, adapter.findings):
        is_draft = is_draft_layer(factors.source)
        layer = Unserved.EXCLUDED if is_draft else model.linear_layer(factors.source)
        if isinstance(layer, LinearLayer):
            if layer.name in adapter.linears:
                raise _served_twice(factors.source, layer.name)
            adapter.linears[layer.name] = fitted(factors, layer)
            if layer.is_interleaved is not None:
                row_orders[layer.name] = layer.is_interleaved
        elif layer is Unserved.EXCLUDED:
            adapter.excluded.append(factors.source)

    reader = ExtrasReader(model, config, adapter.linears)
    reader.read(saved)
    for name, is_interleaved in row_orders.items():
        adapter.linears[name] = in_row_order(adapter.linears[name], is_interleaved, config)
    adapter.copies, adapter.excluded = reader.copies, [*adapter.excluded, *reader.excluded]
    if not (saved.experts or saved.linears or saved.heads or reader.has_read):
        raise AdapterError("The adapter holds no LoRA weights. Save it again from the trainer.")
    return adapter
