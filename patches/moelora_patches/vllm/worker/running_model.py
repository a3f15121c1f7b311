"""Match the module names in an adapter to the modules of the running model."""

from dataclasses import replace

import torch
from vllm.distributed.parallel_state import get_pp_group
from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from moelora_patches.vllm.layers.linear.slicing import dora_fault
from moelora_patches.vllm.layers.norms import is_norm
from moelora_patches.vllm.versions import lora_parts, moe_parts
from moelora_patches.vllm.worker.checks.calls import UNCALLED
from moelora_patches.vllm.worker.checks.linear_shards import REORDERED
from moelora_patches.vllm.worker.manager import Manager
from moelora_patches.vllm.worker.stock_weights import describe
from moelora_plugin import settings
from moelora_plugin.adapters.base_model import (
    ExpertLayer,
    LinearLayer,
    Unserved,
    left_out,
    refused_extras,
    unknown_layer,
)
from moelora_plugin.adapters.loading import Adapter
from moelora_plugin.adapters.module_names import by_standard_name, standard_name, without_trunk
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.derived import has_norm_gain


def _outward(name: str) -> list[str]:
    """A module's name and those of the modules around it, with no wrapper around the model."""
    parts = without_trunk(name).split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _cannot_apply(saved: str, cause: str) -> AdapterError:
    return AdapterError(
        f"The adapter has weights for {saved!r}, which cannot be applied as they were trained: "
        f"{cause}. Train without this module."
    )


class RunningModel:
    def __init__(self, manager: Manager) -> None:
        self._manager, model = manager, manager.model
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and lora_parts.renames_only(mapper)
        self._skipped_prefixes = getattr(model, "lora_skip_prefixes", None) or []
        modules = self._modules = dict(model.named_modules(remove_duplicate=False))
        self.is_tied = manager.others.is_tied and not manager.is_pooling_model
        self._other_ranks = {
            _outward(name)[0] for name, m in modules.items() if isinstance(m, PPMissingLayer)
        }
        if not get_pp_group().is_last_rank:
            self._other_ranks.add("lm_head")  # a model with tied weights may have no such module
        if not get_pp_group().is_first_rank:
            self._other_ranks.add("embed_tokens")  # which it may have for its head alone
        self._omitted = tuple(  # such as the tower under --language-model-only
            f"{name}." for name, m in modules.items() if isinstance(m, StageMissingLayer)
        )
        moe_layers = {name: m for name, m in modules.items() if isinstance(m, moe_parts.MoELayer)}
        self._runners = {  # by the block around each
            name.rpartition(".")[0]: name for name in (*moe_layers, *manager.expert_layers)
        }
        self._linears = self._describe_linears()
        self._pooled = {name: one.base_layer for name, one in manager.linear_layers.items()}
        self._owners = {
            part: name for name in self._pooled for part in (name, *manager.linear_parts[name])
        }
        self._known = {part for name in modules for part in self._unpacked(name)}
        self._by_standard_name = by_standard_name([*self._known]) | by_standard_name(
            [*self._linears]
        )
        # transformers 5 has dropped this level from CLIP's and SigLIP's towers.
        self._by_flat_name = {name.replace(".vision_model.", "."): name for name in self._known}
        self._blocks_by_standard_name = by_standard_name([*self._runners])
        shards = manager.linear_shards
        self._aliases = shards.aliases
        self._aliases_by_standard_name = by_standard_name([*shards.aliases])
        self._other_order = {without_trunk(name) for name in shards.other_order}

    def _describe_linears(self) -> dict[str, LinearLayer | str]:
        """By each name that an adapter may use: the layer, or why it is not served."""
        manager, found = self._manager, dict[str, LinearLayer | str]()
        wrapped = manager.modules | manager.classifiers | manager.linear_layers
        slicings = manager.linear_shards.slicings
        parts = manager.packed_modules | manager.linear_parts
        for name, module in wrapped.items():
            for layer in describe(name, module, parts.get(name, ()), slicings.get(name)):
                # An indexer's wk is never called, but is also a part of a layer that is.
                cause, other = manager.unserved.get(name), found.get(layer.name, UNCALLED)
                if other == UNCALLED or cause not in (None, UNCALLED):
                    found[layer.name] = cause or self._with_extras(name, layer)
        found |= {one.name: manager.unserved.get(one.name, one) for one in manager.others.layers()}
        # A layer that hangs in two places may be wrapped in one only; it still knows its own name.
        for name, module in wrapped.items():
            if name in found and (own_name := getattr(module.base_layer, "prefix", "")):
                found.setdefault(own_name, found[name])
        return found

    def _with_extras(self, name: str, layer: LinearLayer) -> LinearLayer:
        """`layer` is `name`, or a part of it."""
        manager = self._manager
        if name not in manager.linear_layers or name in manager.latent_layers:
            return layer
        linear, slicing = (
            manager.linear_layers[name].base_layer,
            manager.linear_shards.slicings[name],
        )
        refused = refused_extras(linear.bias is not None, slicing.shard.takes_weight)
        refused |= {"magnitude": cause} if (cause := dora_fault(linear, slicing)) else {}
        return replace(layer, refused=refused)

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
        if saved in self._aliases:
            return self._aliases[saved]
        if (name := self._renamed(saved)) is None or name in self._known:
            return name
        if own := self._by_standard_name.get(standard_name(name) or ""):
            return own
        if own := self._by_flat_name.get(name):
            return own
        in_checkpoint = self._aliases_by_standard_name.get(standard_name(saved) or "")
        return self._aliases[in_checkpoint] if in_checkpoint else name

    def _is_on_another_rank(self, name: str) -> bool:
        return not self._other_ranks.isdisjoint(_outward(standard_name(name) or name))

    def _unserved(self, saved: str, name: str, remedy: str | None) -> Unserved:
        if self._is_on_another_rank(name):
            return Unserved.OTHER_RANK
        if f"{name}.".startswith(self._omitted):
            return Unserved.EXCLUDED
        if remedy:
            raise left_out(saved, remedy)
        if name in self._known and name not in self._runners:
            raise _cannot_apply(saved, "vLLM has no LoRA for that layer of this model")
        raise unknown_layer(saved)

    def _flag_for(self, name: str) -> str | None:
        """What would give LoRA to a module that has none, if a flag is all that it lacks."""
        manager, leaf = self._manager, name.rpartition(".")[2]
        if not manager._get_punica_wrapper(name):
            parts = manager.mm_mapping
            if not name.startswith((*parts.tower_model, *parts.connector)):
                return None
            return (
                "Pass --enable-tower-connector-lora, or --language-model-only to serve text alone"
            )
        if is_norm(self._modules.get(name)):
            return f"Set {settings.NORMS}=1"
        if (
            leaf != "lm_head"
            and lora_parts.is_targeted(manager, name)
            and leaf in getattr(manager, "disabled_embedding_modules", ())
        ):
            return "Pass --enable-lora-embedding-modules"
        return (
            None
            if lora_parts.is_targeted(manager, name)
            else f"Add {leaf} to --lora-target-modules"
        )

    def expert_layer(self, saved_block: str) -> ExpertLayer | Unserved:
        if (block := self._renamed(saved_block)) is None:
            return Unserved.EXCLUDED
        if block not in self._runners:
            block = self._blocks_by_standard_name.get(standard_name(block) or "", block)
        runner, manager, saved = self._runners.get(block), self._manager, f"{saved_block}.experts"
        if runner in manager.unserved:
            raise _cannot_apply(saved, manager.unserved[runner])
        if runner in manager.expert_layers:
            geometry = manager.expert_layers[runner].geometry
            return ExpertLayer(runner, geometry, manager.dora_faults[runner])
        return self._unserved(saved, block, runner and self._flag_for(runner))

    def linear_layer(self, saved: str) -> LinearLayer | Unserved:
        if without_trunk(saved) in self._other_order:
            raise _cannot_apply(saved, REORDERED)
        if (name := self._own_name(saved)) is None:
            return Unserved.EXCLUDED
        if isinstance(layer := self._linears.get(name), str):
            raise _cannot_apply(saved, layer)
        if layer:
            owner, _, leaf = layer.name.rpartition(".")
            is_inklings = type(self._modules.get(owner)).__name__ == "InklingDenseMLP"
            is_fused = is_inklings and leaf == "gate_up_proj"
            return replace(layer, is_interleaved=True) if is_fused else layer
        return self._unserved(saved, name, self._flag_for(name) if name in self._known else None)

    def holds(self, saved: str, leaf: str, tensor: torch.Tensor) -> bool:
        name, copies = self._own_name(saved), self._manager.base_copies
        if name is None or self._is_on_another_rank(name) or f"{name}.".startswith(self._omitted):
            return True
        head, module = self._manager.others.head, self._modules.get(name)
        module = (
            head.weights if head and name == head.name else getattr(module, "base_layer", module)
        )
        if leaf == "weight" and isinstance(module, VocabParallelEmbedding):
            return copies.is_embedding(module, tensor)
        layer = self._linears.get(name)
        if leaf == "weight" and isinstance(layer, LinearLayer) and layer.name in self._owners:
            owner = self._owners[layer.name]
            linear, shard = self._pooled[owner], self._manager.linear_shards.slicings[owner].shard
            is_sized = tensor.shape[:1] == (layer.outputs,)
            return is_sized and copies.is_linear(linear, owner, shard, layer.name, tensor)
        return copies.is_tensor(module, leaf, tensor)

    def check_norms(self, adapter: Adapter, dtype: torch.dtype) -> None:
        for name in adapter.linears.keys() & self._manager.others.norms.keys():
            norm, factors = self._manager.others.norms[name], adapter.linears[name]
            base, trained = (
                self._manager.base_copies.readable(norm.module.weight),
                factors.extras.weight,
            )
            assert base is not None and trained is not None
            if not has_norm_gain(trained, base, norm.offset, dtype):
                raise _cannot_apply(factors.source, "the base's weight has zeros where it has none")
