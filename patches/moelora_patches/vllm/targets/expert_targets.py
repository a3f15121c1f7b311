"""The stages of an experts backend that moelora decorates. Importing this changes nothing."""

from collections.abc import Iterable

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.versions.release import replace_present

MOE = "vllm.model_executor.layers.fused_moe"
_CALL = (
    *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "expert_map"),
    *("a1q_scale", "workspace13", "workspace2"),
)


def entry(backend: str, **releases: str) -> PatchTarget:
    return PatchTarget(f"{backend}.apply", _CALL, **releases)


def stages(backend: str, **releases: str) -> list[PatchTarget]:
    return [
        entry(backend, **releases),
        PatchTarget(f"{backend}.activation", ("activation", "output", "input"), **releases),
        PatchTarget(f"{backend}.moe_sum", ("input", "output"), **releases),
    ]


def stock_lora(mixin: str, **releases: str) -> list[PatchTarget]:
    """The host's own two LoRA calls."""
    calls = (f"{mixin}.apply_{gemm}_lora" for gemm in ("w13", "w2"))
    return [PatchTarget(call, ("lora_context",), **releases) for call in calls]


def decorate(patches: Patches, targets: Iterable[PatchTarget]) -> None:
    from moelora_patches.vllm.layers import stages

    by_method = {
        "apply": stages.decorate_apply,
        "activation": stages.decorate_activation,
        "moe_sum": stages.decorate_moe_sum,
        "apply_w13_lora": stages.decorate_stock_lora,
        "apply_w2_lora": stages.decorate_stock_lora,
    }
    replace_present(
        patches, {target: by_method[target.path.rpartition(".")[2]] for target in targets}
    )
