"""The sizes of linear layers, and weights in the form that the host's own layers take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.lora_weights import LoRALayerWeights

from moelora_patches.vllm.layers.linear.slicing import output_slices
from moelora_plugin.adapters.base_model import LinearLayer
from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.shards.linear_shard import Slicing, adapted_twice
from moelora_plugin.adapters.values import scaled_pair


def _slice_sizes(linear: Any) -> list[int]:
    return [one.size for one in output_slices(linear)]


def describe(
    name: str, module: Any, parts: Sequence[str], slicing: Slicing | None
) -> list[LinearLayer]:
    """The names under which an adapter may address a layer, which packs `parts` if it has any."""
    base = module.base_layer
    if isinstance(module, VocabParallelEmbeddingWithLoRA):
        return [LinearLayer(name, base.org_vocab_size, base.embedding_dim, is_embedding=True)]
    if not hasattr(base, "input_size"):  # one of the host's wrappers for a single model
        return [LinearLayer(one, None, None) for one in parts or [name]]
    own = tuple(one.size for one in slicing.shard.slices) if slicing else ()
    sizes = (slicing and slicing.part_sizes) or own or _slice_sizes(base)
    if parts and len(parts) != len(sizes):  # their rows are checked as they are lined up
        return [LinearLayer(part, base.input_size, None, slices=own) for part in parts]
    outputs = {name: sum(sizes), **dict(zip(parts, sizes, strict=False))}
    first = parts[0] if parts else None  # its slices are the layer's first
    return [
        LinearLayer(one, base.input_size, size, slices=own if one == first else ())
        for one, size in outputs.items()
    ]


def host_weights(
    linears: Mapping[str, LinearFactors], manager: Any, dtype: torch.dtype
) -> dict[str, LoRALayerWeights]:
    weights = {}
    for name, factors in linears.items():
        a, b = scaled_pair(factors, dtype)
        pieces = [(name, b)]
        if parts := manager.packed_modules.get(name):  # trained whole, where the host has slices
            if twice := next((part for part in parts if part in linears), None):
                raise adapted_twice(name, twice)
            sizes = _slice_sizes(manager.modules[name].base_layer)
            pieces = list(zip(parts, b.split(sizes), strict=True))
        for part, rows in pieces:
            weights[part] = LoRALayerWeights(part, factors.rank, factors.rank, a, rows, scaling=1)
    return weights
