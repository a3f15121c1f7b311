"""Match the module names in an adapter to the modules of the running model."""

import re
from enum import Enum, auto

from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.models.utils import PPMissingLayer

from moelora_patches.vllm.manager import Manager
from moelora_plugin.errors import AdapterError

# What transformers 5 calls every MoE block, whatever the checkpoint and vLLM call it.
_GENERIC_BLOCK = "mlp"
_BLOCK_AND_REST = re.compile(rf"(?P<block>.*\.\d+\.{_GENERIC_BLOCK})(?P<rest>\..+)")


class Unserved(Enum):
    OTHER_RANK = auto()  # another pipeline stage applies it
    EXCLUDED = auto()  # by a flag, or by the model itself


class ModelNames:
    def __init__(self, manager: Manager) -> None:
        self._manager, model = manager, manager.model
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        self._skipped_prefixes = getattr(model, "lora_skip_prefixes", None) or []
        modules = dict(model.named_modules(remove_duplicate=False))

        self._other_ranks = tuple(
            f"{alias}."
            for name, module in modules.items()
            if isinstance(module, PPMissingLayer)
            for alias in self._aliases(name)
        )
        unwrapped = [name for name, module in modules.items() if isinstance(module, MoERunner)]
        self._runners: dict[str, str] = {}  # by each name of the block around the runner
        for name in (*manager.expert_layers, *unwrapped):
            block = name.rpartition(".")[0]
            generic = f"{block.rpartition('.')[0]}.{_GENERIC_BLOCK}"
            for spelling in (block,) if generic in modules else (block, generic):
                self._runners.update(dict.fromkeys(self._aliases(spelling), name))

        bypassed = [m for layer in manager.expert_layers.values() for m in layer.bypassed_modules()]
        self._dense = {
            alias: part
            for name, module in manager.modules.items()
            if module not in bypassed
            for part in (name, *manager.packed_modules.get(name, ()))
            for alias in self._aliases(part)
        }
        self._known = {
            alias
            for name in modules
            for part in self._unpacked(name)
            for alias in self._aliases(part)
        }

    def _unpacked(self, name: str) -> list[str]:
        parent, _, leaf = name.rpartition(".")
        parts = self._manager.packed_modules_mapping.get(leaf, ()) if leaf != "experts" else ()
        return [name, *(f"{parent}.{part}" for part in parts)]

    def _aliases(self, name: str) -> list[str]:
        """Pooling adapters may lack `model.`, and text-only ones a multimodal prefix."""
        bare = [name.removeprefix("model.")] if self._manager.is_pooling_model else []
        return [name, *bare, *self._manager._get_text_lora_names(name)]

    def _renamed(self, saved: str) -> str | None:
        """In vLLM's spelling, or None for a part that the model leaves out (such as MTP)."""
        if LoRAModel._should_skip_module(saved, self._skipped_prefixes):
            return None
        # Renames are written for the names of tensors, so they may need a following dot.
        name = self._mapper._map_name(f"{saved}.") if self._mapper else saved
        return name and name.removesuffix(".")

    def _unserved(self, saved: str, name: str, is_excluded: bool) -> Unserved:
        if f"{name}.".startswith(self._other_ranks):
            return Unserved.OTHER_RANK
        if is_excluded:
            return Unserved.EXCLUDED
        raise AdapterError(
            f"The adapter has weights for {saved!r}, which is not a layer of this model that "
            "can take LoRA. Serve the base model that it was trained on, or remove these weights."
        )

    def expert_layer(self, saved_block: str) -> str | Unserved:
        if (block := self._renamed(saved_block)) is None:
            return Unserved.EXCLUDED
        runner = self._runners.get(block)
        if runner in self._manager.expert_layers:
            return runner
        is_excluded = runner is not None and not self._manager._match_target_modules(runner)
        return self._unserved(f"{saved_block}.experts", block, is_excluded)

    def dense_module(self, saved: str) -> str | Unserved:
        if (name := self._renamed(saved)) is None:
            return Unserved.EXCLUDED
        if (match := _BLOCK_AND_REST.fullmatch(name)) and match["block"] in self._runners:
            name = self._runners[match["block"]].rpartition(".")[0] + match["rest"]
        if name in self._dense:
            return self._dense[name]
        manager = self._manager
        is_excluded = name.rpartition(".")[2] in manager.disabled_embedding_modules or (
            name in self._known
            and (not manager._match_target_modules(name) or not manager._get_punica_wrapper(name))
        )
        return self._unserved(saved, name, is_excluded)
