"""vLLM's LoRA manager, with adapters in our pool. Layers that stay stock keep the host's slots."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.lora.layers import LoRAMapping, LoRAMappingType
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_patches.base_copies import BaseCopies
from moelora_patches.vllm.layers import latent
from moelora_patches.vllm.layers.classifier import PooledClassifier
from moelora_patches.vllm.layers.experts import PooledMoELayer, has_cuda_graphs
from moelora_patches.vllm.layers.linear.layers import PooledLinear
from moelora_patches.vllm.layers.linear.ops import LinearContext, SequenceParallelContext
from moelora_patches.vllm.layers.stages import ExpertContext
from moelora_patches.vllm.layers.support import check_engine, refusal
from moelora_patches.vllm.layers.towers import EncoderRows, TowerContext, only_adapter
from moelora_patches.vllm.versions import features, lora_parts, moe_parts
from moelora_patches.vllm.worker.checks import calls, graphs, layouts
from moelora_patches.vllm.worker.checks.linear_shards import LinearShards
from moelora_patches.vllm.worker.other_layers import OtherLayers
from moelora_plugin import settings
from moelora_plugin.adapters.ranks import expert_rank_limits
from moelora_plugin.adapters.shards.interface import Shards
from moelora_plugin.adapters.shards.packing import PackedAdapter, largest_adapter
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.contexts import LayerContext
from moelora_plugin.pool.token_slots import TokenSlots
from moelora_plugin.scheduling.messages import Shard

logger = init_logger("vllm.moelora")  # under "vllm", to get its handlers and level


class PooledAdapter(LoRAModel):
    """`loras` holds only the modules that stay stock."""

    packed: PackedAdapter | None = None
    linear_names: frozenset[str]  # of the pooled layers, or their parts; also experts with DoRA
    shard: Shard


class Manager(LRUCacheLoRAModelManager):
    """One in each worker. A slot means the same adapter in the pool and in the stock layers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Kept out of `self.modules`, which the host fills and activates module by module.
        self.expert_layers: dict[str, PooledMoELayer] = {}
        self.linear_layers: dict[str, PooledLinear] = {}
        self.classifiers: dict[str, PooledClassifier] = {}
        self.linear_parts: dict[str, list[str]] = {}  # as `self.packed_modules` is for the host's
        self._hiding_pooled = False
        self._second_names: set[str] = set()
        self.linear_shards = LinearShards()
        self.unserved: dict[str, str] = {}  # by layer: why no adapter may have it
        self.dora_faults: dict[str, str | None] = {}  # by layer of experts
        self.latent_layers: dict[str, Any] = {}  # the attention of each kv_b_proj
        self.base_copies = BaseCopies()
        # Takes an adapter that someone else has read, unless the host is adding its warm-up ones.
        self.on_built_adapter: Callable[[LoRAModel], None] | None = None
        self._passed_on: int | None = None  # the id of such an adapter, until it is "activated"
        check_engine(get_current_vllm_config())
        parallel = get_current_vllm_config().parallel_config
        self._is_sequence_parallel = (
            features.GATHERS_SLOTS_WITH_TOKENS and parallel.use_sequence_parallel_moe
        )
        super().__init__(*args, **kwargs)

        config = self.lora_config
        self.max_expert_rank = (
            config.max_expert_lora_rank if features.HAS_EXPERT_RANK_LIMIT else None
        )
        self.rank_limits, _ = expert_rank_limits(config.max_lora_rank, self.max_expert_rank)
        self._slicings = self.linear_shards.slicings
        self.shards: Shards = {
            name: one.shard
            for name, one in (self.expert_layers | self._slicings | self.classifiers).items()
        }
        self.shards = {**self.shards, **{n: one.shard for n, one in self.others.slicings.items()}}
        self.pooled_names: set[str] = set()  # under which an adapter addresses our linear layers
        # Telling those of a batch costs a GPU sync.
        self._has_stock_layers = any(map(self.is_language, self.modules))
        self._has_stock_towers = not all(map(self.is_language, self.modules))
        self._encoder_rows = EncoderRows(self.lora_slots, self.device)
        self.is_idle = False  # whether the layers are ready for any batch without an adapter
        self._bindings: Bindings | None = None
        grouped_slots = self.lora_slots if self.linear_layers else 0
        self.token_slots = TokenSlots(self.max_num_batched_tokens, self.device, grouped_slots)
        self.pool: Pool | None = None
        if self.shards:
            self.pool = self._create_pool()
            self._bindings = self._bind_layers(self.pool)
        else:
            logger.info("moelora replaced no layer: every LoRA layer of this model stays stock.")
        self._stop_serving({})

    def _stop_serving(self, faults: dict[str, str]) -> None:
        self.unserved = faults | self.unserved
        for name, context in self._contexts.items():
            context.is_served = name not in self.unserved
        served = self.linear_layers.keys() - self.unserved.keys()
        parts = (self.linear_parts[name] for name in served)
        self.pooled_names = served.union(self.others.slicings, *parts)
        # The head's rows are not known in a warm-up.
        self._warm_up_names = self.pooled_names - {self.others.head and self.others.head.name}

    @property
    def _contexts(self) -> dict[str, LayerContext]:
        return self._bindings.contexts if self._bindings else {}

    @contextlib.contextmanager
    def checking_warm_up(self, runner: Any) -> Iterator[None]:
        """Around the host's warm-up and capture."""
        is_second = hasattr(runner, "lora_state")  # Model Runner V2
        has_towers = self.lora_config.enable_tower_connector_lora
        if has_towers and is_second and not features.SECOND_RUNNER_MAPS_TOWERS:
            raise refusal(
                "LoRA on a tower in this release's Model Runner V2", "Install 0.24 or later"
            )
        # Towers and classifier heads run apart from the steps.
        pooled = {
            name: one for name, one in self._contexts.items() if type(one) is not TowerContext
        }
        stock = {
            name: layer
            for name, layer in self.modules.items()
            if self.is_language(name) and name not in getattr(self, "supported_modules_to_save", ())
        }
        faults = calls.bypassed_in_towers(self, self._contexts)
        self._stop_serving(faults | calls.find_faults(runner, self, pooled, stock))
        if self.unserved:
            kinds = sorted({name.rpartition(".")[2] for name in self.unserved})
            logger.info("moelora refuses adapters for %d layers: %s.", len(self.unserved), kinds)
        served = [context for context in pooled.values() if context.is_served]
        is_on_gpu = self.device.type == "cuda"
        if is_on_gpu and is_second:
            for context in served:
                context.has_graphs_without_adapters = features.SECOND_RUNNER_CAPTURES_ADAPTERS
        with contextlib.ExitStack() as stack:
            if served and is_on_gpu:
                stack.enter_context(graphs.checking_captures(served[0], self.token_slots))
            yield
        self.token_slots.checks_rows = True

    def is_language(self, name: str) -> bool:
        """Whether the module follows the language model's tokens, unlike a tower or a connector."""
        language = self.mm_mapping.language_model[0] if self.supports_mm else ""
        return self._get_punica_wrapper(name) is self._get_punica_wrapper(language)

    def _create_lora_modules(self) -> None:
        if not features.WRAPS_EACH_MODULE_ONCE:
            self._second_names = moe_parts.second_names(self.model)
        moe_layers = [
            (block, one)
            for block in self.model.modules()
            for one in block.children()
            if isinstance(one, moe_parts.MoELayer)
        ]
        linears = [
            layer
            for layer in layouts.linear_layers(self.model, self.packed_modules_mapping)
            if self._get_punica_wrapper(layer.name) is not None
        ]
        found = layouts.find_layouts(self.model, linears, self.device)  # before they are wrapped
        mixed = moe_parts.beside_two_expert_sets(self.model)
        self.others, attention = OtherLayers(self), latent.attention_layers(self.model)
        super()._create_lora_modules()
        self.others.install()
        self._fit_linears(found, attention)
        self.unserved = self.linear_shards.faults | self.others.faults
        self.unserved |= dict.fromkeys(mixed, calls.OTHER_ROWS)
        wrappers = [*self.modules.values(), *self.linear_layers.values()]
        for block, layer in moe_layers:
            moe_parts.call_wrappers(block, layer, wrappers)

    def _fit_linears(self, found: dict[Any, Any], attention: dict[Any, Any]) -> None:
        shards = self.linear_shards
        for name, wrapper in self.linear_layers.items():
            layer = layouts.Linear(name, wrapper.base_layer, self.linear_parts[name])
            layout = found.get(layer.module, layouts.NOT_LOADED)
            if layer.module in attention:
                if fault := latent.fault(attention[layer.module]):
                    layout = fault
                else:
                    self.latent_layers[name] = attention[layer.module]
            may_cut = self.lora_config.fully_sharded_loras and layer.module not in attention
            shards.add_pooled(layer, layout, may_cut and self.is_language(name))
            self.linear_parts[name] = list(shards.slicings[name].shard.parts)
        for name, wrapper in (self.modules | self.classifiers).items():
            if (module := wrapper.base_layer) in found:
                shards.add_stock(name, found[module])

    def _create_pool(self) -> Pool:
        config, budget = self.lora_config, settings.pool_bytes()
        if budget is None:
            largest = largest_adapter(self.shards, self.rank_limits, config.max_lora_rank)
            elements = self.lora_slots * largest
        else:
            elements = budget // config.lora_dtype.itemsize
        return Pool(self.shards, self.lora_slots, elements, config.lora_dtype, self.device)

    def _bind_layers(self, pool: Pool) -> Bindings:
        kernels = TORCH if settings.cpu_mode() is settings.CpuMode.TORCH else TRITON
        bindings = Bindings(pool, self.token_slots, kernels, lora_parts.is_batch_invariant())
        rank = self.lora_config.max_lora_rank
        kind = SequenceParallelContext if self._is_sequence_parallel else LinearContext
        for name, slicing in self._slicings.items():
            if attention := self.latent_layers.get(name):
                both = latent.Latent(attention, self.linear_layers[name])
                bindings.bind_linear(name, both, slicing, rank, latent.LatentContext)
            elif self.is_language(name):
                bindings.bind_linear(name, self.linear_layers[name], slicing, rank, kind)
            else:
                bindings.bind_linear(name, self.linear_layers[name], slicing, rank, TowerContext)
                tower: Any = bindings.contexts[name]
                tower.rows, tower.names = self._encoder_rows, (name, *slicing.shard.parts)
        self.others.bind(bindings, rank)
        for name, classifier in self.classifiers.items():
            classifier.bind(name, pool, self.token_slots, self.model.pooler)
        for name, layer in self.expert_layers.items():
            if self.supports_mm and not name.startswith(self.mm_mapping.language_model[0]):
                raise refusal(
                    f"LoRA on experts outside the language model ({name})",
                    "Drop --enable-tower-connector-lora",
                )
            bindings.bind_experts(name, layer, self.rank_limits, ExpertContext)
            if not self.dora_faults.setdefault(name, layer.dora_fault()):
                bindings.admit_dora(name, layer, in_every_batch=has_cuda_graphs())
        classes = sorted({type(layer).__name__ for layer in self.expert_layers.values()})
        plans = bindings.describe_plans()
        logger.info(
            "moelora replaced %d MoE LoRA layers%s, %d linear LoRA layers and the LoRA manager; "
            "%s kernels%s; adapter pool %.2f GiB; %d LoRA layers stay stock.",
            len(self.expert_layers),
            f" ({', '.join(classes)})" if classes else "",
            len(self.linear_layers),
            kernels.name,
            f": {' / '.join(plans)}" if plans else "",
            pool.arena.nbytes / 2**30,
            len(self.modules),
        )
        return bindings

    def register_module(self, module_name: str, module: Any) -> None:
        # Older hosts meet shared experts again, inside the kernel that they have just built.
        if module in self.linear_layers.values():
            return
        if isinstance(module, PooledMoELayer):
            self.expert_layers[module_name] = module
        elif isinstance(module, PooledLinear):
            self.linear_layers[module_name] = module
        elif isinstance(module, PooledClassifier):
            self.classifiers[module_name] = module
        else:
            super().register_module(module_name, module)

    def _register_packed_modules(self, module_full_name: str, *module: Any) -> None:
        if module_full_name in self.modules or module_full_name in self.linear_layers:
            super()._register_packed_modules(module_full_name, *module)
        if module_full_name in self.linear_layers:
            self.linear_parts[module_full_name] = self.packed_modules.pop(module_full_name, [])

    def _match_target_modules(self, module_name: str, *module: Any) -> bool:
        is_hidden = self._hiding_pooled and module_name not in self.modules
        if is_hidden or module_name in self._second_names:
            return False
        return super()._match_target_modules(module_name, *module)

    def create_dummy_lora(self, *args: Any, **kwargs: Any) -> LoRAModel:
        """The warm-up adapter needs nothing in the pool: no launch depends on what a slot holds."""
        self._hiding_pooled = True
        try:
            return super().create_dummy_lora(*args, **kwargs)
        finally:
            self._hiding_pooled = False

    def _create_merged_loras_inplace(self, lora_model: LoRAModel) -> None:
        if lora_model.loras:  # the host assumes at least one
            super()._create_merged_loras_inplace(lora_model)

    def place(self, adapter: PooledAdapter, background: bool) -> None:
        """The caller has made room. The host's cache holds only the adapters that have a slot."""
        self._registered_adapters[adapter.id], self._passed_on = adapter, None
        self.activate_adapter(adapter.id)
        if self.pool is not None and adapter.packed is not None:
            self.pool.place(self.lora_index_to_id.index(adapter.id), adapter.packed, background)

    def _add_adapter(self, lora: LoRAModel) -> None:
        if self.on_built_adapter is None:
            return super()._add_adapter(lora)
        self.on_built_adapter(lora)
        self._passed_on = lora.id

    def activate_adapter(self, lora_id: int) -> bool:
        if lora_id == self._passed_on:  # a user's id, where the slots hold versions' numbers
            self._passed_on = None
            return True
        if is_new := super().activate_adapter(lora_id):
            # Before 0.26 the host keeps the last batch's slots, though an adapter has moved.
            self._last_mapping = None
        return is_new

    def has_arrived(self, number: int) -> bool:
        if self.pool is None or number not in self.lora_index_to_id:
            return True
        return self.pool.is_ready(self.lora_index_to_id.index(number))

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
            before = self.token_slots.adapters
            self.token_slots.update(mapping.index_mapping, self.lora_index_to_id)
            adapters = [self.get_adapter(number) for number in self.token_slots.adapters]
            if self.token_slots.adapters != before:
                self._mark_adapted_layers(adapters)
            if head := self.others.head:
                context: Any = self._contexts[head.name]
                context.follow(mapping.index_mapping, mapping.prompt_mapping, self.lora_index_to_id)
            for classifier in self.classifiers.values():
                classifier.follow(mapping.prompt_mapping, self.lora_index_to_id)
            # A classifier needs the requests of every batch, to give each its number of labels.
            self.is_idle = not (adapters or self._has_stock_layers or self.classifiers)
        elif mapping.type == LoRAMappingType.TOWER:
            self._follow_encoder(only_adapter(mapping.prompt_mapping))
        is_language = mapping.type == LoRAMappingType.LANGUAGE
        if self._has_stock_layers if is_language else self._has_stock_towers:
            super()._set_adapter_mapping(mapping)

    def _follow_encoder(self, number: int) -> None:
        if number:
            names = getattr(self.get_adapter(number), "linear_names", frozenset[str]())
            self._encoder_rows.follow(self.lora_index_to_id.index(number), names)
        else:
            self._encoder_rows.follow()

    def derive(self, numbers: list[int]) -> None:
        """For the adapters of a step."""
        if self._bindings and numbers:
            with lora_parts.gpu_sync_allowed():
                self._bindings.derive(map(self.lora_index_to_id.index, numbers))

    def note_new_base_weights(self) -> None:
        if self._bindings:
            self._bindings.forget_derived()

    def _mark_adapted_layers(self, adapters: list[LoRAModel]) -> None:
        # A warm-up adapter has no list, and stands for any other.
        names = set().union(
            *(getattr(one, "linear_names", self._warm_up_names) for one in adapters)
        )
        if self._bindings:
            self._bindings.mark_adapted(names)
