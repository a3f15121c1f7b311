"""vLLM 0.24 and later, where a MoE layer is a MoERunner. Importing this changes nothing."""

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.targets import attachment, expert_targets
from moelora_patches.vllm.targets.expert_targets import MOE
from moelora_patches.vllm.versions.release import replace_present

_MIXIN = f"{MOE}.experts.lora_experts_mixin:LoRAExpertsMixin"
_DECORATED = (
    *expert_targets.stages(f"{MOE}.experts.triton_moe:TritonExperts"),
    # It inherits the other two stages.
    expert_targets.entry(f"{MOE}.experts.triton_moe:TritonWNA16Experts"),
    *expert_targets.stages(f"{MOE}.experts.marlin_moe:MarlinExperts"),
    *expert_targets.stock_lora(_MIXIN),
)
_PREFERS_TRTLLM = PatchTarget(
    f"{MOE}.oracle.unquantized:_trtllm_bf16_lora_supported", ("moe_config",), since="0.26"
)

TARGETS = (
    *_DECORATED,
    _PREFERS_TRTLLM,
    PatchTarget(f"{_MIXIN}._lora_context"),
    PatchTarget(f"{MOE}:MoERunner"),
    PatchTarget(
        f"{MOE}.prepare_finalize.naive_dp_ep:MoEPrepareAndFinalizeNaiveDPEPModular.set_lora_context",
        since="0.35",
    ),
    PatchTarget(f"{MOE}.modular_kernel:FusedMoEKernel.fused_experts"),
    PatchTarget("vllm.lora.layers:FusedMoEWithLoRA._ep_check"),
    *attachment.SHARED_TARGETS,
)


def _patch_experts(patches: Patches) -> None:
    from moelora_patches.vllm.layers import backends

    replace_present(patches, {_PREFERS_TRTLLM: backends.decorate_prefers_trtllm})
    expert_targets.decorate(patches, _DECORATED)


def apply() -> None:
    attachment.attach(TARGETS, _patch_experts)


undo = attachment.detach
