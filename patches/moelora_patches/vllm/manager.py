"""vLLM's LoRA manager, with expert adapters in our pool. Dense layers keep the host's slots."""

from functools import partial
from typing import Any

from vllm.logger import init_logger
from vllm.lora.layers import LoRAMapping, LoRAMappingType
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager

from moelora_kernels.layer import LayerShape, LoraLayer
from moelora_kernels.paths import TORCH, TRITON, compile_plan
from moelora_patches.vllm.layers import PooledMoELayer
from moelora_patches.vllm.stages import ExpertContext
from moelora_patches.vllm.support import refusal
from moelora_plugin import settings
from moelora_plugin.adapters.packing import PackedAdapter
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.plans import PlanTable
from moelora_plugin.pool import Pool, largest_adapter
from moelora_plugin.token_slots import TokenSlots

logger = init_logger("vllm.moelora")  # under "vllm", to get its handlers and level


class PooledAdapter(LoRAModel):
    """`loras` holds only the dense modules."""

    experts: PackedAdapter | None = None


class Manager(LRUCacheLoRAModelManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Kept out of `self.modules`, which the host fills and activates module by module.
        self.expert_layers: dict[str, PooledMoELayer] = {}
        self._hiding_experts = False
        super().__init__(*args, **kwargs)

        config = self.lora_config
        self.rank_limits, _ = expert_rank_limits(config.max_lora_rank, config.max_expert_lora_rank)
        self.shards = {name: layer.shard for name, layer in self.expert_layers.items()}
        self._token_slots = TokenSlots(self.max_num_batched_tokens, self.device)
        self.pool: Pool | None = None
        if self.expert_layers:
            self.pool = self._create_pool()
            self._bind_layers(self.pool)
        else:
            logger.info("moelora replaced no layer: no routed experts take LoRA in this model.")

    def _create_pool(self) -> Pool:
        dtype, budget = self.lora_config.lora_dtype, settings.pool_bytes()
        if budget is None:
            elements = self.lora_slots * largest_adapter(self.shards, self.rank_limits)
        else:
            elements = budget // dtype.itemsize
        return Pool(self.shards, self.lora_slots, elements, dtype, self.device)

    def _bind_layers(self, pool: Pool) -> None:
        kernels = TORCH if settings.cpu_mode() is settings.CpuMode.TORCH else TRITON
        limits, tokens = self.rank_limits, self._token_slots
        plans: dict[LayerShape, PlanTable] = {}
        for name, module in self.expert_layers.items():
            if self.supports_mm and not name.startswith(self.mm_mapping.language_model[0]):
                raise refusal(
                    f"LoRA on experts outside the language model ({name})",
                    "Drop --enable-tower-connector-lora",
                )
            shape = module.shape
            layer = LoraLayer(
                shape, pool.arena, pool.tables[name], limits.fused_gate_up_rank, limits.rank
            )
            if shape not in plans:
                plans[shape] = PlanTable(shape, limits.rank, len(tokens.slots), self.device)
                # The host's warm-up meets only some batch sizes, and so only some plans.
                if pool.arena.is_cuda:
                    base = module.base_weights
                    plans[shape].compile(
                        partial(compile_plan, layer=layer, base=base, slots=tokens.slots)
                    )
            module.bind(ExpertContext(layer, tokens, plans[shape], kernels))
        logger.info(
            "moelora replaced %d MoE LoRA layers (%s) and the LoRA manager; %s kernels: %s; "
            "adapter pool %.2f GiB; %d dense LoRA layers stay stock.",
            len(self.expert_layers),
            ", ".join(sorted({type(layer).__name__ for layer in self.expert_layers.values()})),
            kernels.name,
            " / ".join(dict.fromkeys(table.describe() for table in plans.values())),
            pool.arena.nbytes / 2**30,
            len(self.modules),
        )

    def register_module(self, module_name: str, module: Any) -> None:
        if isinstance(module, PooledMoELayer):
            self.expert_layers[module_name] = module
        else:
            super().register_module(module_name, module)

    def _register_packed_modules(self, module_full_name: str, module: Any) -> None:
        if module_full_name not in self.expert_layers:
            super()._register_packed_modules(module_full_name, module)

    def _match_target_modules(self, module_name: str) -> bool:
        if self._hiding_experts and module_name in self.expert_layers:
            return False
        return super()._match_target_modules(module_name)

    def create_dummy_lora(self, *args: Any, **kwargs: Any) -> LoRAModel:
        """The warm-up adapter needs no expert weights: no launch depends on what a slot holds."""
        self._hiding_experts = True
        try:
            return super().create_dummy_lora(*args, **kwargs)
        finally:
            self._hiding_experts = False

    def _create_merged_loras_inplace(self, lora_model: LoRAModel) -> None:
        if lora_model.loras:  # the host assumes at least one
            super()._create_merged_loras_inplace(lora_model)

    def activate_adapter(self, lora_id: int) -> bool:
        is_new = super().activate_adapter(lora_id)
        if is_new and self.pool is not None:
            experts = getattr(self._registered_adapters[lora_id], "experts", None)
            if experts is not None:
                self.pool.place(self.lora_index_to_id.index(lora_id), experts)
        return is_new

    def _deactivate_adapter(self, lora_id: int) -> None:
        if self.pool is not None and lora_id in self.lora_index_to_id:
            self.pool.release(self.lora_index_to_id.index(lora_id))
        super()._deactivate_adapter(lora_id)

    def remove_all_adapters(self) -> None:
        super().remove_all_adapters()
        if self.pool is not None:
            for slot in range(self.lora_slots):
                self.pool.release(slot)

    def _set_adapter_mapping(self, mapping: LoRAMapping) -> None:
        if mapping.type == LoRAMappingType.LANGUAGE:
            self._token_slots.update(mapping.index_mapping, self.lora_index_to_id)
        if self.modules:  # the host's metadata costs a GPU sync, and only its own layers read it
            super()._set_adapter_mapping(mapping)
