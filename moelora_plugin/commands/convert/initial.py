"""Undo an initialisation that changed the base weights, such as PiSSA's.

Training began from W - s B0 A0, so against W the adapter is s (B A - B0 A0): one of twice the rank.
"""

from dataclasses import replace

import torch

from moelora_plugin.adapters.base_model import BaseModel
from moelora_plugin.adapters.canonical import stacked
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.storage.files import SavedAdapter
from moelora_plugin.errors import AdapterError

_FIELD = "init_lora_weights"
_SUBTRACTING = ("pissa", "olora", "corda", "astra", "lora_ga", "lora-ga")


def _factor_shapes(saved: SavedAdapter) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in saved.tensors.items() if ".lora_" in key}


def _check_pair(trained: SavedAdapter, first: SavedAdapter) -> None:
    if not str(init := trained.fields.get(_FIELD)).lower().startswith(_SUBTRACTING):
        raise AdapterError(
            f"The adapter has {_FIELD} = {str(init)[:100]!r}, which does not subtract the first "
            "factors from the base weights, so --initial cannot undo it. Leave that out."
        )
    if _factor_shapes(trained) != _factor_shapes(first):
        raise AdapterError(
            "--initial has other modules or ranks than the adapter. Give the same run's adapter, "
            "as it was saved before the first step."
        )
    if not any(one.any() for key, one in first.tensors.items() if ".lora_B." in key):
        raise AdapterError("Every B in --initial is zero, so it is no such initialisation's.")


def read_against_base(trained: SavedAdapter, first: SavedAdapter, model: BaseModel) -> Adapter:
    _check_pair(trained, first)
    # One config and one order of keys, so that both readings line up.
    fields, keys = {**trained.fields, _FIELD: True}, _factor_shapes(trained)
    adapter = read_adapter(fields, trained.tensors, model)
    fields["trainable_token_indices"] = None
    start = read_adapter(fields, {key: first.tensors[key] for key in keys}, model)
    for name, old in start.linears.items():
        pair = adapter.linears[name]
        a, b = torch.cat([pair.a, old.a]), torch.cat([pair.b, -old.b], 1)
        adapter.linears[name] = replace(pair, a=a, b=b)
    for name, layer in adapter.experts.items():
        adapter.experts[name] = [
            replace(
                new,
                a=torch.cat([stacked(new.a), stacked(old.a)], 1),
                b=torch.cat([stacked(new.b), -stacked(old.b)], 2),
            )
            for new, old in zip(layer, start.experts[name], strict=True)
        ]
    return adapter
