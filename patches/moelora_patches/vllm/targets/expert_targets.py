"""The stages of an experts backend that moelora decorates. Importing this changes nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.layers.backends.interface import ATTRIBUTE, DrivenBackend, ExpertsBackend
from moelora_patches.vllm.versions.release import present, replace_present

MOE = "vllm.model_executor.layers.fused_moe"
Backends = Mapping[PatchTarget, ExpertsBackend]  # by the host's class

_PARAMETERS = {
    "apply": (
        *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "expert_map"),
        *("a1q_scale", "workspace13", "workspace2"),
    ),
    "activation": ("activation", "output", "input"),
    "moe_sum": ("input", "output"),
    "is_supported_config": (
        *("cls", "moe_config", "weight_key", "activation_key", "activation_format"),
    ),
    "supports_lora": (),
}


def _method(host_class: PatchTarget, name: str) -> PatchTarget:
    return replace(host_class, path=f"{host_class.path}.{name}", parameters=_PARAMETERS[name])


def stages(backends: Backends) -> list[PatchTarget]:
    return [_method(one, stage) for one, backend in backends.items() for stage in backend.stages]


def _driven(backends: Backends) -> list[PatchTarget]:
    return [one for one, backend in backends.items() if isinstance(backend, DrivenBackend)]


def selection(backends: Backends) -> list[PatchTarget]:
    """By which the host decides whether a driven backend may have LoRA."""
    names = "is_supported_config", "supports_lora"
    return [_method(one, name) for one in _driven(backends) for name in names]


def stock_lora(mixin: str, since: str = "0", before: str | None = None) -> list[PatchTarget]:
    """The host's own two LoRA calls."""
    calls = (f"{mixin}.apply_{gemm}_lora" for gemm in ("w13", "w2"))
    return [PatchTarget(call, ("lora_context",), since=since, before=before) for call in calls]


def patch(patches: Patches, backends: Backends, stock_calls: Iterable[PatchTarget] = ()) -> None:
    from moelora_patches.vllm.layers import stages as ours

    by_method = {
        "apply": ours.decorate_apply,
        "activation": ours.decorate_activation,
        "moe_sum": ours.decorate_moe_sum,
    }
    for host_class in present(backends):
        patches.add(host_class, ATTRIBUTE, backends[host_class])
    decorators = {one: by_method[one.path.rpartition(".")[2]] for one in stages(backends)}
    replace_present(patches, decorators | dict.fromkeys(stock_calls, ours.decorate_stock_lora))
    for host_class in present(_driven(backends)):
        _give_lora(patches, host_class)


def _give_lora(patches: Patches, host_class: PatchTarget) -> None:
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

    from moelora_patches.vllm.layers.backends.selection import decorate_is_supported

    for name in ("_lora_context", "set_lora_context", "supports_lora"):
        patches.add(host_class, name, vars(LoRAExpertsMixin)[name])
    patches.replace(_method(host_class, "is_supported_config"), decorate_is_supported)
