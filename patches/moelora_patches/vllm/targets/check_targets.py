"""Where the start-up checks attach to the host. Importing this changes nothing."""

from typing import Any

from moelora_patches.patching import HostMethod, Patches, PatchTarget

WORKER = PatchTarget("vllm.v1.worker.worker_base:WorkerWrapperBase")
_ALL_WEIGHTS = PatchTarget(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
    ("model_config", "model"),
)

TARGETS = (
    WORKER,
    _ALL_WEIGHTS,
    PatchTarget("vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model"),
    PatchTarget("vllm.model_executor.parameter:ModelWeightParameter"),
    PatchTarget("vllm.model_executor.layers.linear:LinearBase"),
    PatchTarget("vllm.model_executor.layers.linear:UnquantizedLinearMethod"),
    PatchTarget("vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase"),
    PatchTarget("vllm.model_executor.models.utils:StageMissingLayer"),
)


def manager_of(wrapper: Any) -> Any:
    """The worker's LoRA manager, or None without --enable-lora."""
    runner = getattr(wrapper.worker, "model_runner", None)
    return getattr(getattr(runner, "lora_manager", None), "_adapter_manager", None)


def _warm_up(wrapper: Any) -> Any:
    if (manager := manager_of(wrapper)) is None:
        return wrapper.worker.compile_or_warm_up_model()
    with manager.checking_warm_up(wrapper.worker.model_runner):
        return wrapper.worker.compile_or_warm_up_model()


def _changing_weights(name: str) -> HostMethod:
    """These may write weights in place, with no call of the model's `load_weights`."""

    def method(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        if manager := manager_of(wrapper):
            manager.note_new_base_weights()
        return getattr(wrapper.worker, name)(*arguments, **options)

    return method


def patch(patches: Patches) -> None:
    from moelora_patches.layout_probe import checkpoint

    patches.replace(_ALL_WEIGHTS, checkpoint.decorate_all_weights)
    # The wrapper passes on what it lacks, so this reaches any worker class, with no import of it.
    patches.add(WORKER, "compile_or_warm_up_model", _warm_up)
    for name in ("reload_weights", "update_weights", "finish_weight_update"):
        patches.add(WORKER, name, _changing_weights(name))
