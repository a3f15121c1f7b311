"""Where loading, scheduling and metrics attach to the host. Importing this changes nothing."""

from moelora_patches.patching import Patches, Seam

_CORE = Seam("vllm.v1.engine.core:EngineCore")
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_MODELS = "vllm.entrypoints.openai.models.serving"

_ADD_LORA = Seam(f"{_CORE.path}.add_lora", ("lora_request",))
_REMOVE_LORA = Seam(f"{_CORE.path}.remove_lora", ("lora_id",))
_PIN_LORA = Seam(f"{_CORE.path}.pin_lora", ("lora_id",))
_LIST_LORAS = Seam(f"{_CORE.path}.list_loras")
_WORKER_CALL = Seam(f"{_CORE.path}.collective_rpc")
_ADD_REQUEST = Seam(f"{_CORE.path}.add_request", ("request",))
_POST_STEP = Seam(f"{_CORE.path}.post_step", ("model_executed",))
_HAS_WORK = Seam("vllm.v1.engine.core:EngineCoreProc.has_work")
_IS_READY = Seam(f"{_SCHEDULER}._handle_blocked_waiting_request", ("request",))
_FREE_REQUEST = Seam(f"{_SCHEDULER}._free_request", ("request",))
_PROCESS_OUTPUTS = Seam(
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs", ("engine_core_outputs",)
)
_OFFLINE_ADD = Seam("vllm.v1.engine.llm_engine:LLMEngine.add_lora", ("lora_request",))
_LOAD_ROUTE = Seam(f"{_MODELS}:OpenAIServingModels.load_lora_adapter")
_UNLOAD_ROUTE = Seam(f"{_MODELS}:OpenAIServingModels.unload_lora_adapter", ("request",))
_MODELS_LOGGER = Seam(f"{_MODELS}:logger")
_METRICS = "vllm.entrypoints.serve.instrumentator.metrics"
_METRICS_ROUTE = Seam(f"{_METRICS}:attach_router", ("app",))
_METRICS_REGISTRY = Seam(f"{_METRICS}:get_prometheus_registry")

SEAMS = (
    _CORE,
    _ADD_LORA,
    _REMOVE_LORA,
    _PIN_LORA,
    _LIST_LORAS,
    _WORKER_CALL,
    _ADD_REQUEST,
    _POST_STEP,
    _HAS_WORK,
    _IS_READY,
    _FREE_REQUEST,
    _PROCESS_OUTPUTS,
    _OFFLINE_ADD,
    _LOAD_ROUTE,
    _UNLOAD_ROUTE,
    _MODELS_LOGGER,
    _METRICS_ROUTE,
    _METRICS_REGISTRY,
    Seam("vllm.outputs:RequestError", ("code", "message")),
    Seam("vllm.v1.engine.core:EngineCoreProc.is_running"),
    Seam("vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async"),
    Seam("vllm.v1.engine.llm_engine:LLMEngine._register_lora"),
    Seam("vllm.v1.request:Request.update_block_hashes"),
    Seam("vllm.v1.request:RequestStatus.WAITING_FOR_STREAMING_REQ"),
    Seam("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys"),
    Seam("vllm.utils.cpu_resource_utils:get_cgroup_memory_limit"),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm import engine_core, frontend, metrics

    patches.add(_CORE, "moelora_call", engine_core.moelora_call)
    for seam in (_REMOVE_LORA, _PIN_LORA, _LIST_LORAS):
        patches.replace(seam, engine_core.decorate_lora_call)
    patches.replace(_ADD_LORA, engine_core.decorate_add_lora)
    patches.replace(_WORKER_CALL, engine_core.decorate_worker_call)
    patches.replace(_ADD_REQUEST, engine_core.decorate_add_request)
    patches.replace(_POST_STEP, engine_core.decorate_post_step)
    patches.replace(_HAS_WORK, engine_core.decorate_has_work)
    patches.replace(_IS_READY, engine_core.decorate_is_ready)
    patches.replace(_FREE_REQUEST, engine_core.decorate_free_request)
    patches.replace(_PROCESS_OUTPUTS, frontend.decorate_process_outputs)
    patches.replace(_OFFLINE_ADD, frontend.decorate_offline_add)
    patches.replace(_LOAD_ROUTE, frontend.decorate_load_route)
    patches.replace(_UNLOAD_ROUTE, frontend.decorate_unload_route)
    patches.replace(_MODELS_LOGGER, frontend.WithoutStaleCacheWarning)
    patches.replace(_METRICS_ROUTE, metrics.decorate_attach_router)
    patches.replace(_METRICS_REGISTRY, metrics.decorate_registry)
