"""vLLM 0.20 to 0.23, where a FusedMoE's experts call a LoRA mixin. Importing changes nothing."""

from functools import partial

from moelora_patches.patching import Seam
from moelora_patches.vllm import attachment, expert_seams
from moelora_patches.vllm.expert_seams import MOE

_MIXIN = "lora_experts_mixin:LoRAExpertsMixin"
# Both moved into the package `experts` within this era.
_DECORATED = (
    *expert_seams.stages(f"{MOE}.fused_moe:TritonExperts", before="0.21"),
    *expert_seams.stages(f"{MOE}.experts.triton_moe:TritonExperts", since="0.21"),
    *expert_seams.stock_lora(f"{MOE}.{_MIXIN}", before="0.22"),
    *expert_seams.stock_lora(f"{MOE}.experts.{_MIXIN}", since="0.22"),
)

SEAMS = (
    *_DECORATED,
    Seam(f"{MOE}.{_MIXIN}._lora_context", before="0.22"),
    Seam(f"{MOE}.experts.{_MIXIN}._lora_context", since="0.22"),
    Seam(f"{MOE}:FusedMoE"),
    Seam(f"{MOE}.modular_kernel:FusedMoEKernel.fused_experts"),
    Seam("vllm.lora.layers:FusedMoEWithLoRA._ep_check", since="0.21"),
    *attachment.SHARED_SEAMS,
)


def apply() -> None:
    attachment.attach(SEAMS, partial(expert_seams.decorate, seams=_DECORATED))


undo = attachment.detach
