"""The stages of an experts backend that moelora decorates. Importing this changes nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.layers.backends.interface import ATTRIBUTE, ExpertsBackend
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
}


def stages(backends: Backends) -> list[PatchTarget]:
    return [
        replace(host_class, path=f"{host_class.path}.{stage}", parameters=_PARAMETERS[stage])
        for host_class, backend in backends.items()
        for stage in backend.stages
    ]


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
