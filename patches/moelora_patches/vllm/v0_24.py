"""vLLM 0.24 and later, where a MoE layer is a MoERunner. Importing this changes nothing."""

from moelora_patches.patching import Patches, Seam
from moelora_patches.vllm import attachment, expert_seams
from moelora_patches.vllm.expert_seams import MOE
from moelora_patches.vllm.release import replace_present

_MIXIN = f"{MOE}.experts.lora_experts_mixin:LoRAExpertsMixin"
_DECORATED = (
    *expert_seams.stages(f"{MOE}.experts.triton_moe:TritonExperts"),
    # It inherits the other two stages.
    expert_seams.entry(f"{MOE}.experts.triton_moe:TritonWNA16Experts"),
    *expert_seams.stages(f"{MOE}.experts.marlin_moe:MarlinExperts"),
    *expert_seams.stock_lora(_MIXIN),
)
_PREFERS_TRTLLM = Seam(
    f"{MOE}.oracle.unquantized:_trtllm_bf16_lora_supported", ("moe_config",), since="0.26"
)

SEAMS = (
    *_DECORATED,
    _PREFERS_TRTLLM,
    Seam(f"{_MIXIN}._lora_context"),
    Seam(f"{MOE}:MoERunner"),
    Seam(
        f"{MOE}.prepare_finalize.naive_dp_ep:MoEPrepareAndFinalizeNaiveDPEPModular.set_lora_context",
        since="0.35",
    ),
    Seam(f"{MOE}.modular_kernel:FusedMoEKernel.fused_experts"),
    Seam("vllm.lora.layers:FusedMoEWithLoRA._ep_check"),
    *attachment.SHARED_SEAMS,
)


def _patch_experts(patches: Patches) -> None:
    from moelora_patches.vllm import backends

    replace_present(patches, {_PREFERS_TRTLLM: backends.decorate_prefers_trtllm})
    expert_seams.decorate(patches, _DECORATED)


def apply() -> None:
    attachment.attach(SEAMS, _patch_experts)


undo = attachment.detach
