"""vLLM 0.20 to 0.23, where a FusedMoE's experts call a LoRA mixin. Importing changes nothing."""

from functools import partial

from moelora_patches.patching import PatchTarget
from moelora_patches.vllm.layers.backends.triton import Triton
from moelora_patches.vllm.targets import attachment, expert_targets
from moelora_patches.vllm.targets.expert_targets import MOE

_MIXIN = "lora_experts_mixin:LoRAExpertsMixin"
# Both moved into the package `experts` within these releases.
_BACKENDS = {
    PatchTarget(f"{MOE}.fused_moe:TritonExperts", before="0.21"): Triton(),
    PatchTarget(f"{MOE}.experts.triton_moe:TritonExperts", since="0.21"): Triton(),
}
_STOCK_CALLS = (
    *expert_targets.stock_lora(f"{MOE}.{_MIXIN}", before="0.22"),
    *expert_targets.stock_lora(f"{MOE}.experts.{_MIXIN}", since="0.22"),
)

TARGETS = (
    *expert_targets.stages(_BACKENDS),
    *_STOCK_CALLS,
    PatchTarget(f"{MOE}.{_MIXIN}._lora_context", before="0.22"),
    PatchTarget(f"{MOE}.experts.{_MIXIN}._lora_context", since="0.22"),
    PatchTarget(f"{MOE}:FusedMoE"),
    PatchTarget(f"{MOE}.modular_kernel:FusedMoEKernel.fused_experts"),
    PatchTarget("vllm.lora.layers:FusedMoEWithLoRA._ep_check", since="0.21"),
    *attachment.SHARED_TARGETS,
)


def apply() -> None:
    attachment.attach(
        TARGETS, partial(expert_targets.patch, backends=_BACKENDS, stock_calls=_STOCK_CALLS)
    )


undo = attachment.detach
