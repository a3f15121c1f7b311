"""The layers of the running model that take LoRA, under the names that adapters give them."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from moelora_patches.sglang.layers import linears
from moelora_patches.sglang.layers.experts import Experts
from moelora_patches.sglang.layers.shared_expert import FusedSharedExpert
from moelora_plugin.adapters.base_model import ExpertLayer, LinearLayer, left_out, unknown_layer
from moelora_plugin.adapters.loading import Adapter, read_adapter
from moelora_plugin.adapters.module_names import by_standard_name, standard_name
from moelora_plugin.adapters.storage.files import SavedAdapter


class RunningModel:
    is_tied = False

    def __init__(self, model: torch.nn.Module, config: Any) -> None:
        modules = dict(model.named_modules())
        self.experts = {
            name: Experts(one, config) for name, one in modules.items() if isinstance(one, FusedMoE)
        }
        self.linears = {name: one for name, one in modules.items() if type(one) in linears.CLASSES}
        self.linear_shards = {
            name: linears.shard_of(name, one) for name, one in self.linears.items()
        }
        self._blocks = {name.rpartition(".")[0]: name for name in self.experts}
        self._linears: dict[str, LinearLayer] = {}
        for name, shard in self.linear_shards.items():
            sizes = [one.size for one in shard.slices]
            outputs = {name: sum(sizes), **dict(zip(shard.parts, sizes, strict=False))}
            inputs = self.linears[name].input_size
            self._linears |= {one: LinearLayer(one, inputs, size) for one, size in outputs.items()}
        self._shared = [
            FusedSharedExpert(name, one.geometry)
            for name, one in self.experts.items()
            if one.has_shared_expert
        ]
        for shared in self._shared:
            self._linears |= shared.linear_layers()
        self._by_standard_name = by_standard_name([*self._blocks, *self._linears])

    def read(self, saved: SavedAdapter) -> Adapter:
        """With every factor under the name of the layer that applies it."""
        adapter = read_adapter(saved.fields, saved.tensors, self)
        for shared in self._shared:
            shared.move_factors(adapter)
        return adapter

    def _own_name(self, saved: str) -> str:
        return self._by_standard_name.get(standard_name(saved) or "", saved)

    def expert_layer(self, saved_block: str) -> ExpertLayer:
        if (name := self._blocks.get(self._own_name(saved_block))) is None:
            raise unknown_layer(f"{saved_block}.experts")
        return ExpertLayer(name, self.experts[name].geometry)

    def linear_layer(self, saved: str) -> LinearLayer:
        if (layer := self._linears.get(self._own_name(saved))) is None:
            if standard_name(saved) in ("embed_tokens", "lm_head"):
                raise left_out(saved, "Serve it on vLLM, or train without the embeddings and head")
            raise unknown_layer(saved)
        return layer

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        return False
