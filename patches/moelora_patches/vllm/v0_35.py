"""The patches for vLLM 0.35, where MoE layers are MoERunners. Importing this changes nothing."""

import sys
from importlib.metadata import version

from moelora_patches.patching import Patches, Seam, require
from moelora_patches.vllm import expert_seams, serving_seams
from moelora_plugin import compat
from moelora_plugin.errors import SetupError
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.registry import plugin_manager

_MANAGER = "vllm.lora.model_manager:LRUCacheLoRAModelManager"
_LINEAR = "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA"
_SHARDED_KINDS = ("Column", "MergedColumn", "QKV", "MergedQKV", "Row")
_WORKER_MANAGER = "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager"

_LAYER_CLASSES = Seam("vllm.lora.utils:_all_lora_classes")
_RUNNER_MANAGER = Seam("vllm.v1.worker.lora_model_runner_mixin:LRUCacheWorkerLoRAManager")
_CACHE_FACTORS = Seam("vllm.envs:environment_variables")

# What we replace, then what our subclasses override or call. An override whose original has
# been renamed would never run, and would raise no error.
SEAMS = (
    *expert_seams.SEAMS,
    *serving_seams.SEAMS,
    _LAYER_CLASSES,
    _RUNNER_MANAGER,
    _CACHE_FACTORS,
    Seam("vllm.lora.layers:FusedMoEWithLoRA.create_lora_weights", ("max_loras", "lora_config")),
    Seam("vllm.lora.layers:FusedMoEWithLoRA.set_mapping"),
    Seam("vllm.lora.layers:FusedMoEWithLoRA._ep_check"),
    Seam("vllm.lora.layers:FusedMoE3DWithLoRA.can_replace_layer", ("source_layer",)),
    Seam(f"{_LINEAR}.apply", ("x", "bias")),
    Seam(f"{_LINEAR}._apply_lora_to_output", ("x", "output")),
    Seam(f"{_LINEAR}._init_lora_stream_context"),
    Seam(f"{_LINEAR}.create_lora_weights", ("max_loras", "lora_config")),
    *(
        Seam(f"vllm.lora.layers:{name}.can_replace_layer")
        for name in (
            *(f"{kind}ParallelLinearWithLoRA" for kind in _SHARDED_KINDS),
            *(f"{kind}ParallelLinearWithShardedLoRA" for kind in _SHARDED_KINDS),
            "MergedColumnParallelLinearVariableSliceWithLoRA",
            "ReplicatedLinearWithLoRA",
        )
    ),
    *(
        Seam(f"vllm.model_executor.layers.linear:{kind}ParallelLinear")
        for kind in ("Column", "QKV", "Row")
    ),
    Seam("vllm.distributed:tensor_model_parallel_all_reduce"),
    Seam("vllm.distributed:get_tensor_model_parallel_world_size"),
    Seam("vllm.envs:VLLM_BATCH_INVARIANT"),
    Seam("vllm.lora.lora_model:LoRAModel._should_skip_module"),
    Seam("vllm.lora.request:_TensorLoRARequest"),
    Seam(f"{_MANAGER}._create_lora_modules"),
    Seam(f"{_MANAGER}.register_module", ("module_name", "module")),
    Seam(f"{_MANAGER}._register_packed_modules"),
    Seam(f"{_MANAGER}._create_merged_loras_inplace"),
    Seam(f"{_MANAGER}._deactivate_adapter", ("lora_id",)),
    Seam(f"{_MANAGER}._set_adapter_mapping", ("mapping",)),
    Seam(f"{_MANAGER}._match_target_modules", ("module_name",)),
    Seam(f"{_MANAGER}._get_punica_wrapper", ("module_name",)),
    Seam(f"{_MANAGER}._validate_classification_head_lora"),
    Seam(f"{_WORKER_MANAGER}.create_lora_manager", ("model", "vllm_config")),
    Seam(f"{_WORKER_MANAGER}.add_dummy_lora", ("lora_request", "rank")),
    Seam(f"{_WORKER_MANAGER}.add_adapter", ("lora_request",)),
    Seam(f"{_WORKER_MANAGER}.remove_adapter", ("adapter_id",)),
    Seam(f"{_WORKER_MANAGER}.pin_adapter", ("adapter_id",)),
    Seam(f"{_WORKER_MANAGER}.list_adapters"),
    Seam(f"{_WORKER_MANAGER}._apply_adapters", ("lora_requests",)),
    Seam(f"{_WORKER_MANAGER}._manager_cls"),
)

_patches = Patches()


@hookimpl(trylast=True)
def moelora_layer_classes(host: str) -> list[type]:
    from moelora_patches.vllm import dense_layers
    from moelora_patches.vllm.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA

    return [FusedMoEWithLoRA, FusedMoE3DWithLoRA, *dense_layers.CLASSES] if host == "vllm" else []


def apply() -> None:
    if _patches:
        return
    require(SEAMS, compat.remedy("vllm"))
    from moelora_patches.vllm.worker_manager import WorkerManager

    hooks, this_module = plugin_manager(), sys.modules[__name__]
    if not hooks.is_registered(this_module):
        hooks.register(this_module)
    try:
        classes = [one for some in hooks.hook.moelora_layer_classes(host="vllm") for one in some]
    except Exception as error:
        raise SetupError(
            f"A moelora_layer_classes hook failed ({error!r}). Repair or uninstall its package."
        ) from error
    # vLLM's compile cache is keyed on its environment variables, not on which layers it traced.
    names = [f"{one.__module__}.{one.__qualname__}" for one in classes]
    salt = " ".join([version("moelora"), __name__, *names])

    _patches.replace(_CACHE_FACTORS, lambda known: {**known, "MOELORA_BUILD": lambda: salt})
    _patches.replace(_LAYER_CLASSES, lambda stock: (*classes, *stock))
    _patches.replace(_RUNNER_MANAGER, lambda _: WorkerManager)
    expert_seams.patch(_patches)
    serving_seams.patch(_patches)


def undo() -> None:
    _patches.undo()
