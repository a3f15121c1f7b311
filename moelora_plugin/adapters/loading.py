"""Read a whole adapter for a base model. Every tensor is applied, or is named to the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moelora_plugin.adapters.base_model import BaseModel, DenseLayer, ExpertLayer, Unserved
from moelora_plugin.adapters.canonical import CanonicalAdapter, DenseFactors
from moelora_plugin.adapters.dense import check_fit, read_dense
from moelora_plugin.adapters.pacing import give_way
from moelora_plugin.adapters.peft_config import PeftConfig
from moelora_plugin.adapters.reading import Context, Findings, read_layer
from moelora_plugin.adapters.saved import sort_tensors
from moelora_plugin.errors import AdapterError


@dataclass
class Adapter:
    """Under the base model's names. Its tensors still belong to the file, or to the caller."""

    experts: CanonicalAdapter = field(default_factory=dict)
    dense: dict[str, DenseFactors] = field(default_factory=dict)
    heads: dict[str, torch.Tensor] = field(default_factory=dict)  # such as score.weight
    excluded: list[str] = field(default_factory=list)  # saved modules that the model leaves out
    findings: Findings = field(default_factory=Findings)


def _served_twice(saved: str, name: str) -> AdapterError:
    return AdapterError(f"{saved!r} is a second set of weights for {name!r}. Remove one.")


def _check_embedding_copy(
    saved: str, weight: torch.Tensor, model: BaseModel, findings: Findings
) -> None:
    is_same = model.has_embedding(saved, weight)
    if is_same is None:
        findings.warn(
            f"The adapter carries a whole weight for {saved!r}. It is taken for a copy of the base "
            "model's, which could not be checked here."
        )
    elif not is_same:
        raise AdapterError(
            f"The adapter carries a whole weight for {saved!r} that differs from this model's, as "
            "after adding tokens. Serve a base model that has this weight."
        )


def read_adapter(
    fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], model: BaseModel
) -> Adapter:
    """Checks names, shapes and scales. Values are checked as they are converted for serving."""
    config = PeftConfig(fields)
    saved = sort_tensors(tensors, config.whole_modules)
    if not (saved.experts or saved.dense or saved.heads):
        raise AdapterError("The adapter holds no LoRA weights. Save it again from the trainer.")
    adapter = Adapter(heads=saved.heads)

    for block, modules in saved.experts.items():
        give_way()
        experts = model.expert_layer(block)
        if isinstance(experts, ExpertLayer):
            if experts.name in adapter.experts:
                raise _served_twice(block, experts.name)
            context = Context(experts.geometry, config, adapter.findings)
            adapter.experts[experts.name] = read_layer(modules, context)
        elif experts is Unserved.EXCLUDED:
            adapter.excluded.append(f"{block}.experts")

    for factors in read_dense(saved.dense, model, config, adapter.findings):
        layer = model.dense_layer(factors.source)
        if isinstance(layer, DenseLayer):
            if layer.name in adapter.dense:
                raise _served_twice(factors.source, layer.name)
            check_fit(factors, layer)
            adapter.dense[layer.name] = factors
        elif layer is Unserved.EXCLUDED:
            adapter.excluded.append(factors.source)

    for name, weight in saved.embedding_copies.items():
        _check_embedding_copy(name, weight, model, adapter.findings)
    return adapter
