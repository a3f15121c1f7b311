"""vLLM 0.15 to 0.19, where the LoRA layer decorates its own kernel. Importing changes nothing."""

import functools
from typing import Any

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.vllm.layers.backends.triton import Triton
from moelora_patches.vllm.targets import attachment, expert_targets
from moelora_patches.vllm.targets.expert_targets import MOE
from moelora_patches.vllm.versions.release import replace_present

_TRITON = PatchTarget(f"{MOE}.fused_moe:TritonExperts")
_BACKENDS = {_TRITON: Triton()}
_CHUNKING = PatchTarget(f"{_TRITON.path}.enable_chunking", before="0.18")
_INJECT = PatchTarget("vllm.lora.layers:FusedMoEWithLoRA._inject_lora_into_fused_moe")

TARGETS = (
    _TRITON,
    *expert_targets.stages(_BACKENDS),
    _CHUNKING,
    _INJECT,
    PatchTarget(f"{MOE}:FusedMoE"),
    PatchTarget(f"{MOE}.modular_kernel:FusedMoEModularKernel.forward", before="0.17"),
    PatchTarget(f"{MOE}.modular_kernel:FusedMoEKernel.apply", since="0.17"),
    *attachment.SHARED_TARGETS,
)


def _decorate_inject(host_inject: HostMethod) -> HostMethod:
    """Our layers keep the kernel that the host builds, without the host's decorators on it."""
    from moelora_patches.vllm.layers.experts import PooledMoELayer
    from moelora_patches.vllm.versions import moe_parts

    @functools.wraps(host_inject)
    def inject(layer: Any) -> None:
        host_inject(layer)
        if isinstance(layer, PooledMoELayer):
            kernel = moe_parts.kernel(layer.base_layer)
            delattr(kernel, "forward" if "forward" in vars(kernel) else "apply")
            del kernel.fused_experts.activation, kernel.fused_experts.moe_sum

    return inject


def _decorate_chunking(host_chunks: HostMethod) -> HostMethod:
    """A chunk does not say which of the batch's tokens it holds, and so not their adapters."""
    return lambda experts: experts._lora_context is None and host_chunks(experts)


def _patch_experts(patches: Patches) -> None:
    patches.add(_TRITON, "_lora_context", None)
    patches.replace(_INJECT, _decorate_inject)
    replace_present(patches, {_CHUNKING: _decorate_chunking})
    expert_targets.patch(patches, _BACKENDS)


def apply() -> None:
    attachment.attach(TARGETS, _patch_experts)


undo = attachment.detach
