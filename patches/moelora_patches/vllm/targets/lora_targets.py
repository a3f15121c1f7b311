"""Where our layers and managers attach to the host's. Importing this changes nothing."""

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.targets import check_targets
from moelora_patches.vllm.versions.release import replace_present

_MANAGER = "vllm.lora.model_manager:LRUCacheLoRAModelManager"
_LINEAR = "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA"
_MAPPER = "vllm.model_executor.models.utils:WeightsMapper"
_POOLERS = "vllm.model_executor.layers.pooler"
_SHARDED_KINDS = ("Column", "MergedColumn", "QKV", "MergedQKV", "Row")
_WORKER_MANAGER = "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager"

_LAYER_CLASSES = PatchTarget("vllm.lora.utils:_all_lora_classes")
_FROM_TENSORS = PatchTarget(
    "vllm.lora.lora_model:LoRAModel.from_lora_tensors", ("lora_model_id", "tensors", "peft_helper")
)
_CACHE_FACTORS = PatchTarget("vllm.envs:environment_variables")
_LOAD_MODEL = PatchTarget(
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model", since="0.35"
)
_RUNNER_INPUTS = PatchTarget(
    "vllm.v1.worker.gpu.lora_utils:LoraState.make_lora_inputs",
    ("req_ids", "idx_mapping", "num_scheduled_tokens"),
    since="0.35",
)
_MAKE_CLASSIFIER = PatchTarget(
    "vllm.lora.model_manager:from_layer_classification",
    ("layer", "max_loras", "lora_config", "model_config", "is_token_level"),
    since="0.33",
)
_GRAPH_SIZES = PatchTarget("vllm.config:VllmConfig._set_cudagraph_sizes", since="0.35")
ATTENTION_BUILDERS = PatchTarget(
    "vllm.v1.worker.utils:AttentionGroup.create_metadata_builders", ("vllm_config",), since="0.35"
)

# What we replace, then what our subclasses override or call. An override whose original has
# been renamed would never run, and would raise no error.
TARGETS = (
    _LAYER_CLASSES,
    _CACHE_FACTORS,
    _LOAD_MODEL,
    _RUNNER_INPUTS,
    _MAKE_CLASSIFIER,
    _GRAPH_SIZES,
    ATTENTION_BUILDERS,
    PatchTarget("vllm.config:CompilationConfig.max_prefill_cudagraph_capture_tokens", since="0.35"),
    PatchTarget("vllm.platforms.interface:Platform.get_cudagraph_capture_defaults", since="0.35"),
    *check_targets.TARGETS,
    PatchTarget(
        "vllm.lora.layers:FusedMoEWithLoRA.create_lora_weights", ("max_loras", "lora_config")
    ),
    PatchTarget("vllm.lora.layers:FusedMoEWithLoRA.set_mapping"),
    PatchTarget("vllm.lora.layers:FusedMoE3DWithLoRA.can_replace_layer", ("source_layer",)),
    PatchTarget(f"{_LINEAR}.apply", ("x", "bias")),
    PatchTarget(f"{_LINEAR}._apply_lora_to_output", ("x", "output"), since="0.20"),
    PatchTarget(f"{_LINEAR}._apply_base_forward", ("x",), since="0.20"),
    PatchTarget(f"{_LINEAR}._init_lora_stream_context", since="0.20"),
    PatchTarget(f"{_LINEAR}.create_lora_weights", ("max_loras", "lora_config")),
    *(
        PatchTarget(f"vllm.lora.layers:{name}.can_replace_layer")
        for name in (
            *(f"{kind}ParallelLinearWithLoRA" for kind in _SHARDED_KINDS),
            *(f"{kind}ParallelLinearWithShardedLoRA" for kind in _SHARDED_KINDS),
            "MergedColumnParallelLinearVariableSliceWithLoRA",
            "ReplicatedLinearWithLoRA",
        )
    ),
    *(
        PatchTarget(f"vllm.model_executor.layers.linear:{kind}ParallelLinear")
        for kind in ("Column", "QKV", "Row")
    ),
    PatchTarget("vllm.distributed:tensor_model_parallel_all_reduce"),
    PatchTarget("vllm.distributed:get_tensor_model_parallel_world_size"),
    PatchTarget("vllm.envs:VLLM_BATCH_INVARIANT", since="0.19"),
    PatchTarget("vllm.lora.lora_model:LoRAModel._should_skip_module", since="0.16"),
    PatchTarget(f"{_POOLERS}.special:DispatchPooler.replace_classifier", since="0.33"),
    PatchTarget("vllm.lora.utils:is_in_target_modules", since="0.19"),
    PatchTarget("vllm.exceptions:LoRAAdapterNotFoundError", since="0.18"),
    PatchTarget("vllm.utils.gpu_sync_debug:gpu_sync_allowed", since="0.25"),
    PatchTarget(f"{_MAPPER}._map_name"),
    PatchTarget(f"{_MAPPER}.get_unstacked_mapper", since="0.25", before="0.29"),
    PatchTarget(f"{_MAPPER}.get_rename_mapper", since="0.29"),
    PatchTarget(f"{_MANAGER}._create_lora_modules"),
    PatchTarget(f"{_MANAGER}.register_module", ("module_name", "module")),
    PatchTarget(f"{_MANAGER}._register_packed_modules"),
    PatchTarget(f"{_MANAGER}._create_merged_loras_inplace"),
    PatchTarget(f"{_MANAGER}.activate_adapter", ("lora_id",)),
    PatchTarget(f"{_MANAGER}._deactivate_adapter", ("lora_id",)),
    PatchTarget(f"{_MANAGER}._set_adapter_mapping", ("mapping",)),
    PatchTarget(f"{_MANAGER}._match_target_modules", ("module_name",)),
    PatchTarget(f"{_MANAGER}._get_punica_wrapper", ("module_name",)),
    PatchTarget(f"{_WORKER_MANAGER}.create_lora_manager", ("model", "vllm_config")),
    PatchTarget(f"{_WORKER_MANAGER}.add_dummy_lora", ("lora_request", "rank")),
    PatchTarget(f"{_WORKER_MANAGER}.add_adapter", ("lora_request",)),
    PatchTarget(f"{_WORKER_MANAGER}.remove_adapter", ("adapter_id",)),
    PatchTarget(f"{_WORKER_MANAGER}.remove_all_adapters"),
    PatchTarget(f"{_WORKER_MANAGER}.pin_adapter", ("adapter_id",)),
    PatchTarget(f"{_WORKER_MANAGER}.list_adapters"),
    PatchTarget(f"{_WORKER_MANAGER}._apply_adapters", ("lora_requests",)),
    PatchTarget(f"{_WORKER_MANAGER}._manager_cls"),
    PatchTarget(f"{_WORKER_MANAGER}._load_adapter"),
    PatchTarget(f"{_MANAGER}._add_adapter", ("lora",)),
    PatchTarget("vllm.lora.layers:BaseLayerWithLoRA"),
    PatchTarget("vllm.lora.lora_model:LoRAModel.from_local_checkpoint"),
    _FROM_TENSORS,
    PatchTarget("vllm.lora.peft_helper:PEFTHelper.from_local_dir"),
    PatchTarget("vllm.lora.peft_helper:PEFTHelper.from_dict"),
)


def patch(patches: Patches, classes: list[type], salt: str) -> None:
    from moelora_patches.vllm.frontend import graph_sizes
    from moelora_patches.vllm.layers.classifier import PooledClassifier
    from moelora_patches.vllm.versions import features, sleep
    from moelora_patches.vllm.worker import attention_splits, built_adapters, runner

    # vLLM's compile cache is keyed on its environment variables, not on which layers it traced.
    patches.replace(_CACHE_FACTORS, lambda known: {**known, "MOELORA_BUILD": lambda: salt})
    patches.replace(_LAYER_CLASSES, lambda stock: (*classes, *stock))
    patches.replace(_FROM_TENSORS, built_adapters.decorate_from_tensors)
    decorators = {_LOAD_MODEL: runner.decorate_load, _RUNNER_INPUTS: runner.decorate_inputs}
    replace_present(patches, decorators | {_GRAPH_SIZES: graph_sizes.decorate_set_sizes})
    replace_present(patches, {ATTENTION_BUILDERS: attention_splits.decorate_builders})
    replace_present(patches, {_MAKE_CLASSIFIER: lambda _: PooledClassifier})
    check_targets.patch(patches)
    if not features.KEEPS_LORA_IN_SLEEP:
        sleep.patch(patches)
