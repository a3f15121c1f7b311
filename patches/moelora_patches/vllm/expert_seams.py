"""Where moelora attaches to the experts backends of vLLM 0.35. Importing this changes nothing."""

from moelora_patches.patching import Patches, Seam

_EXPERTS = "vllm.model_executor.layers.fused_moe.experts.triton_moe:TritonExperts"

_APPLY = Seam(
    f"{_EXPERTS}.apply",
    (
        *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "expert_map"),
        *("workspace13", "workspace2"),
    ),
)
_ACTIVATION = Seam(f"{_EXPERTS}.activation", ("activation", "output", "input"))
_MOE_SUM = Seam(f"{_EXPERTS}.moe_sum", ("input", "output"))

SEAMS = (
    _APPLY,
    _ACTIVATION,
    _MOE_SUM,
    Seam(f"{_EXPERTS}.set_lora_context"),
    Seam(f"{_EXPERTS}._lora_context"),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm import stages

    patches.replace(_APPLY, stages.decorate_apply)
    patches.replace(_ACTIVATION, stages.decorate_activation)
    patches.replace(_MOE_SUM, stages.decorate_moe_sum)
