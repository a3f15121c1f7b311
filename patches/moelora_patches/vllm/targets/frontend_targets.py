"""Where refusals, groups and metrics attach to the front end. Importing this changes nothing."""

from dataclasses import replace

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.vllm.versions.release import replace_present

_MODELS = "vllm.entrypoints.openai.models.serving"
_METRICS = "vllm.entrypoints.serve.instrumentator.metrics"
_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"
_ASYNC = "vllm.v1.engine.async_llm:AsyncLLM"
_CLIENTS = "vllm.v1.engine.core_client"
_LLM = "vllm.entrypoints.llm:LLM"

_PROCESS_OUTPUTS = PatchTarget(
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs", ("engine_core_outputs",)
)
_ADD_LORA = PatchTarget(f"{_OFFLINE}.add_lora", ("lora_request",))
_ADD_LORA_ASYNC = PatchTarget(f"{_ASYNC}.add_lora", ("lora_request",))
_REMOVE_LORA = PatchTarget(f"{_OFFLINE}.remove_lora", ("lora_id",))
_REMOVE_LORA_ASYNC = PatchTarget(f"{_ASYNC}.remove_lora", ("lora_id",))
_OFFLINE_ADD = replace(_ADD_LORA, since="0.35")
_LOAD_ROUTE = PatchTarget(f"{_MODELS}:OpenAIServingModels.load_lora_adapter", ("request",))
_UNLOAD_ROUTE = PatchTarget(f"{_MODELS}:OpenAIServingModels.unload_lora_adapter", ("request",))
_MODELS_LOGGER = PatchTarget(f"{_MODELS}:logger")
_METRICS_ROUTE = PatchTarget(f"{_METRICS}:attach_router", ("app",))
_METRICS_REGISTRY = PatchTarget(f"{_METRICS}:get_prometheus_registry")
_NOTE_REQUEST = PatchTarget(
    "vllm.v1.engine.output_processor:OutputProcessor.add_request",
    ("request", "prompt", "parent_req"),
)
_ADD_REQUEST = PatchTarget(f"{_OFFLINE}.add_request", ("prompt", "lora_request"))
_ADD_REQUEST_ASYNC = PatchTarget(f"{_ASYNC}.add_request", ("prompt", "lora_request"))
_ADD_ON_ENGINES = PatchTarget(f"{_CLIENTS}:AsyncMPClient.add_lora_async", ("lora_request",))
_REMOVE_ON_ENGINES = PatchTarget(f"{_CLIENTS}:AsyncMPClient.remove_lora_async", ("lora_id",))
_DP_MODE = PatchTarget(
    "vllm.lora.dp_manager:resolve_dp_lora_mode", ("lora_config", "parallel_config"), since="0.36"
)
_DP_MANAGER = PatchTarget("vllm.lora.dp_manager:StaticDPLoRAManager", since="0.36")
_OFFLINE_CALLS = (
    *(
        PatchTarget(f"{_LLM}.{name}")
        for name in ("generate", "chat", "beam_search", "encode", "score")
    ),
    *(PatchTarget(f"{_LLM}.{name}", since="0.36") for name in ("enqueue", "enqueue_chat")),
)

TARGETS = (
    *(_PROCESS_OUTPUTS, _OFFLINE_ADD, _LOAD_ROUTE, _UNLOAD_ROUTE, _MODELS_LOGGER),
    *(_METRICS_ROUTE, _METRICS_REGISTRY, _NOTE_REQUEST, _ADD_REQUEST, _ADD_REQUEST_ASYNC),
    *(_ADD_ON_ENGINES, _REMOVE_ON_ENGINES, _DP_MODE, _DP_MANAGER, *_OFFLINE_CALLS),
    *(_ADD_LORA, _ADD_LORA_ASYNC, _REMOVE_LORA, _REMOVE_LORA_ASYNC),
    PatchTarget(f"{_CLIENTS}:SyncMPClient._send_input", ("request_type", "request")),
    PatchTarget("vllm.v1.engine:EngineCoreRequestType.UTILITY"),
    PatchTarget("vllm.lora.request:LoRARequest.base_model_name"),
    PatchTarget(f"{_MODELS}:create_error_response", ("message", "err_type", "status_code")),
    PatchTarget(f"{_OFFLINE}._register_lora", since="0.35"),
    PatchTarget("vllm.exceptions:VLLMValidationError"),
    PatchTarget(f"{_CLIENTS}:AsyncMPClient._call_utility_async", ("engine",)),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm.frontend import (
        joint_loading,
        metrics,
        request_groups,
        routes,
        tensor_requests,
    )

    decorators: dict[PatchTarget, HostMethod] = {
        _PROCESS_OUTPUTS: routes.decorate_process_outputs,
        _OFFLINE_ADD: routes.decorate_offline_add,
        _LOAD_ROUTE: routes.decorate_load_route,
        _UNLOAD_ROUTE: routes.decorate_unload_route,
        _MODELS_LOGGER: routes.without_stale_cache_warning,
        _METRICS_ROUTE: metrics.decorate_attach_router,
        _METRICS_REGISTRY: metrics.decorate_registry,
        _ADD_ON_ENGINES: joint_loading.decorate_add_lora,
        _REMOVE_ON_ENGINES: joint_loading.decorate_remove_lora,
        _ADD_REQUEST_ASYNC: joint_loading.decorate_add_request,
        _DP_MODE: joint_loading.decorate_mode,
        _DP_MANAGER: joint_loading.without_static_manager,
    }
    replace_present(patches, decorators)
    grouping: dict[PatchTarget, HostMethod] = {
        **dict.fromkeys(_OFFLINE_CALLS, request_groups.decorate_offline_call),
        _METRICS_ROUTE: request_groups.decorate_attach_router,
        _NOTE_REQUEST: request_groups.decorate_note_request,
        _ADD_REQUEST: request_groups.decorate_add_request,
        _ADD_REQUEST_ASYNC: request_groups.decorate_add_request_async,
    }
    replace_present(patches, grouping)
    carrying: dict[PatchTarget, HostMethod] = {
        _REMOVE_LORA: tensor_requests.decorate_remove_lora,
        _REMOVE_LORA_ASYNC: tensor_requests.decorate_remove_lora,
        _ADD_LORA: tensor_requests.decorate_add_lora,
        _ADD_LORA_ASYNC: tensor_requests.decorate_add_lora_async,
        _ADD_REQUEST: tensor_requests.decorate_add_request,
        _ADD_REQUEST_ASYNC: tensor_requests.decorate_add_request_async,
    }
    replace_present(patches, carrying)
