"""Where refusals and metrics attach to the front end. Importing this changes nothing."""

from moelora_patches.patching import HostMethod, Patches, Seam
from moelora_patches.vllm.release import replace_present

_MODELS = "vllm.entrypoints.openai.models.serving"
_METRICS = "vllm.entrypoints.serve.instrumentator.metrics"
_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"

_PROCESS_OUTPUTS = Seam(
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs", ("engine_core_outputs",)
)
_OFFLINE_ADD = Seam(f"{_OFFLINE}.add_lora", ("lora_request",), since="0.35")
_LOAD_ROUTE = Seam(f"{_MODELS}:OpenAIServingModels.load_lora_adapter", ("request",))
_UNLOAD_ROUTE = Seam(f"{_MODELS}:OpenAIServingModels.unload_lora_adapter", ("request",))
_MODELS_LOGGER = Seam(f"{_MODELS}:logger")
_METRICS_ROUTE = Seam(f"{_METRICS}:attach_router", ("app",))
_METRICS_REGISTRY = Seam(f"{_METRICS}:get_prometheus_registry")

SEAMS = (
    *(_PROCESS_OUTPUTS, _OFFLINE_ADD, _LOAD_ROUTE, _UNLOAD_ROUTE, _MODELS_LOGGER),
    *(_METRICS_ROUTE, _METRICS_REGISTRY),
    Seam(f"{_MODELS}:create_error_response", ("message", "err_type", "status_code")),
    Seam(f"{_OFFLINE}._register_lora", since="0.35"),
    Seam("vllm.exceptions:VLLMValidationError"),
    Seam("vllm.v1.engine.core_client:AsyncMPClient._call_utility_async", ("engine",)),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm import frontend, metrics

    decorators: dict[Seam, HostMethod] = {
        _PROCESS_OUTPUTS: frontend.decorate_process_outputs,
        _OFFLINE_ADD: frontend.decorate_offline_add,
        _LOAD_ROUTE: frontend.decorate_load_route,
        _UNLOAD_ROUTE: frontend.decorate_unload_route,
        _MODELS_LOGGER: frontend.without_stale_cache_warning,
        _METRICS_ROUTE: metrics.decorate_attach_router,
        _METRICS_REGISTRY: metrics.decorate_registry,
    }
    replace_present(patches, decorators)
