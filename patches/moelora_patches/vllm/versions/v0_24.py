"""vLLM 0.24 and later, where a MoE layer is a MoERunner. Importing this changes nothing."""

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.vllm.layers.backends.humming import Humming
from moelora_patches.vllm.layers.backends.marlin import Marlin
from moelora_patches.vllm.layers.backends.triton import Triton, TritonPacked
from moelora_patches.vllm.targets import attachment, expert_targets
from moelora_patches.vllm.targets.expert_targets import MOE
from moelora_patches.vllm.versions.release import replace_present, since

_MIXIN = f"{MOE}.experts.lora_experts_mixin:LoRAExpertsMixin"
_HUMMING = f"{MOE}.experts.fused_humming_moe"
_BACKENDS = {
    PatchTarget(f"{MOE}.experts.triton_moe:TritonExperts"): Triton(),
    PatchTarget(f"{MOE}.experts.triton_moe:TritonWNA16Experts"): TritonPacked(),
    PatchTarget(f"{MOE}.experts.marlin_moe:MarlinExperts"): Marlin(),
    PatchTarget(f"{_HUMMING}:HummingIndexedExperts", since="0.36"): Humming(),
}
_STOCK_CALLS = expert_targets.stock_lora(_MIXIN)
_PREFERS_TRTLLM = PatchTarget(
    f"{MOE}.oracle.unquantized:_trtllm_bf16_lora_supported", ("moe_config",), since="0.26"
)
_PREPARE = PatchTarget(
    f"{MOE}.modular_kernel:FusedMoEKernelModularImpl._prepare",
    ("hidden_states", "topk_weights", "topk_ids", "global_num_experts", "expert_map"),
    since="0.36",
)
_GEMM_TYPE = PatchTarget(f"{_HUMMING}:get_humming_moe_gemm_type", ("moe_config",), since="0.36")
_CONVERSION = PatchTarget(
    "vllm.model_executor.layers.quantization.utils.humming.moe:_process_single_sublayer",
    ("layer", "input_schema"),
    since="0.36",
)
_HUMMING_CALLS = {
    "prepare_buffers": ("workspace1", "workspace2", "M", "topk", "activation"),
    "prepare_humming_moe_kwargs": ("topk_ids", "expert_map", "expert_tokens_meta"),
    "humming_forward": ("sublayer_name", "inputs", "weight", "input_scale", "outputs"),
    "estimate_local_valid_shape_m": ("topk_ids",),
    "executed_activation_key": ("weight_key", "activation_key"),
}

TARGETS = (
    *expert_targets.stages(_BACKENDS),
    *expert_targets.selection(_BACKENDS),
    *(
        PatchTarget(f"{_HUMMING}:HummingIndexedExperts.{name}", parameters, since="0.36")
        for name, parameters in _HUMMING_CALLS.items()
    ),
    _GEMM_TYPE,
    _CONVERSION,
    PatchTarget(f"{_HUMMING}:_is_humming_quant_method", since="0.36"),
    PatchTarget("vllm.config.quantization:user_activation_override", since="0.36"),
    PatchTarget(f"{_MIXIN}.set_lora_context", since="0.36"),
    PatchTarget(f"{_MIXIN}.supports_lora", since="0.36"),
    *_STOCK_CALLS,
    _PREFERS_TRTLLM,
    _PREPARE,
    PatchTarget(f"{MOE}.modular_kernel:FusedMoEPrepareAndFinalize.activation_format", since="0.36"),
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


def _decorate_prefers_trtllm(host_prefers: HostMethod) -> HostMethod:
    """On Blackwell the host takes those experts for LoRA unasked, and we cannot serve them."""
    return lambda config: config.moe_backend not in ("auto", "triton") and host_prefers(config)


def _patch_experts(patches: Patches) -> None:
    from moelora_patches.vllm.layers.stages import decorate_prepare

    replace_present(
        patches, {_PREFERS_TRTLLM: _decorate_prefers_trtllm, _PREPARE: decorate_prepare}
    )
    expert_targets.patch(patches, _BACKENDS, _STOCK_CALLS)
    if since("0.36"):
        from moelora_patches.vllm.layers.backends import selection

        patches.replace(_GEMM_TYPE, selection.decorate_gemm_type)
        patches.replace(_CONVERSION, selection.decorate_conversion)


def apply() -> None:
    attachment.attach(TARGETS, _patch_experts)


undo = attachment.detach
