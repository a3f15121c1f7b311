"""Match the module names in an adapter to the modules of the running model."""

from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from moelora_patches.vllm import anatomy
from moelora_patches.vllm.dense import describe
from moelora_patches.vllm.embedding_copies import is_copy_of
from moelora_patches.vllm.manager import Manager
from moelora_patches.vllm.release import installed, since
from moelora_plugin.adapters.base_model import DenseLayer, ExpertLayer, Unserved, unknown_layer
from moelora_plugin.adapters.spelling import by_standard_name, standard_name, without_trunk
from moelora_plugin.errors import AdapterError


def _outward(name: str) -> list[str]:
    """A module's name and those of the modules around it, with no wrapper around the model."""
    parts = without_trunk(name).split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _renames_only(mapper: Any) -> Any:
    if since("0.29"):
        return mapper.get_rename_mapper()
    return mapper.get_unstacked_mapper() if since("0.25") else mapper


class RunningModel:
    def __init__(self, manager: Manager) -> None:
        self._manager, model = manager, manager.model
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and _renames_only(mapper)
        self._skipped_prefixes = getattr(model, "lora_skip_prefixes", None) or []
        modules = dict(model.named_modules(remove_duplicate=False))

        classes = {one for module in modules.values() for one in type(module).__mro__}
        self._has_mla = any(one.__name__ == "MLAAttention" for one in classes)
        self._other_ranks = {
            _outward(name)[0] for name, m in modules.items() if isinstance(m, PPMissingLayer)
        }
        moe_layers = {name: m for name, m in modules.items() if isinstance(m, anatomy.MoELayer)}
        self._runners = {  # by the block around each
            name.rpartition(".")[0]: name for name in (*moe_layers, *manager.expert_layers)
        }
        bypassed = [m for layer in moe_layers.values() for m in anatomy.bypassed_routers(layer)]
        wrapped = manager.modules | manager.linear_layers
        parts = manager.packed_modules | manager.linear_parts
        self._dense = {
            layer.name: layer
            for name, module in wrapped.items()
            if module not in bypassed
            for layer in describe(name, module, parts.get(name, ()))
        }
        # A layer that hangs in two places may be wrapped in one only; it still knows its own name.
        for name, module in wrapped.items():
            if name in self._dense and (own_name := getattr(module.base_layer, "prefix", "")):
                self._dense.setdefault(own_name, self._dense[name])
        self._embeddings = {
            name.removesuffix(".base_layer"): module
            for name, module in modules.items()
            if isinstance(module, VocabParallelEmbedding)
        }
        self._known = {part for name in modules for part in self._unpacked(name)}
        self._by_standard_name = by_standard_name([*self._known]) | by_standard_name([*self._dense])
        self._blocks_by_standard_name = by_standard_name([*self._runners])

    def _unpacked(self, name: str) -> list[str]:
        parent, _, leaf = name.rpartition(".")
        parts = self._manager.packed_modules_mapping.get(leaf, ()) if leaf != "experts" else ()
        return [name, *(f"{parent}.{part}" for part in parts)]

    def _renamed(self, saved: str) -> str | None:
        """In vLLM's spelling, or None for a part that the model leaves out (such as MTP)."""
        if self._skipped_prefixes and LoRAModel._should_skip_module(saved, self._skipped_prefixes):
            return None
        # Renames are written for the names of tensors, so they may need a following dot.
        name = self._mapper._map_name(f"{saved}.") if self._mapper else saved
        return name and name.removesuffix(".")

    def _own_name(self, saved: str) -> str | None:
        if (name := self._renamed(saved)) is None or name in self._known:
            return name
        return self._by_standard_name.get(standard_name(name) or "", name)

    def _is_on_another_rank(self, name: str) -> bool:
        return not self._other_ranks.isdisjoint(_outward(standard_name(name) or name))

    def _unserved(self, saved: str, name: str, is_excluded: bool) -> Unserved:
        if self._is_on_another_rank(name):
            return Unserved.OTHER_RANK
        if is_excluded:
            return Unserved.EXCLUDED
        raise unknown_layer(saved)

    def expert_layer(self, saved_block: str) -> ExpertLayer | Unserved:
        if (block := self._renamed(saved_block)) is None:
            return Unserved.EXCLUDED
        if block not in self._runners:
            block = self._blocks_by_standard_name.get(standard_name(block) or "", block)
        runner, manager = self._runners.get(block), self._manager
        if runner in manager.expert_layers:
            return ExpertLayer(runner, manager.expert_layers[runner].geometry)
        is_excluded = runner is not None and not manager.is_targeted(runner)
        return self._unserved(f"{saved_block}.experts", block, is_excluded)

    def dense_layer(self, saved: str) -> DenseLayer | Unserved:
        if (name := self._own_name(saved)) is None:
            return Unserved.EXCLUDED
        if self._has_mla and name.endswith(".kv_b_proj") and name in self._dense:
            # Its kernels keep the layer from before it was wrapped, even where decoding has LoRA.
            raise AdapterError(
                f"The adapter has weights for {saved!r}, which the latent attention of vLLM "
                f"{installed()} would leave out of prefills. Set VLLM_MLA_DISABLE=1, or train "
                "without kv_b_proj."
            )
        if name in self._dense:
            return self._dense[name]
        manager = self._manager
        is_excluded = name in self._known and (
            name.rpartition(".")[2] in getattr(manager, "disabled_embedding_modules", ())
            or not manager.is_targeted(name)
            or not manager._get_punica_wrapper(name)
        )
        return self._unserved(saved, name, is_excluded)

    def has_embedding(self, saved: str, weight: torch.Tensor) -> bool | None:
        name = self._own_name(saved) or saved
        if self._is_on_another_rank(name):
            return True
        if (module := self._embeddings.get(name)) is None:
            raise unknown_layer(saved)
        return is_copy_of(module, weight)
