"""Where moelora attaches to the experts backends of vLLM 0.35. Importing this changes nothing."""

from moelora_patches.patching import Patches, Seam

_BACKENDS = "vllm.model_executor.layers.fused_moe.experts"
_TRITON = f"{_BACKENDS}.triton_moe:TritonExperts"
_TRITON_WNA16 = f"{_BACKENDS}.triton_moe:TritonWNA16Experts"  # inherits the stages of _TRITON
_MARLIN = f"{_BACKENDS}.marlin_moe:MarlinExperts"
_MIXIN = f"{_BACKENDS}.lora_experts_mixin:LoRAExpertsMixin"

_CALL = (
    *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "expert_map"),
    *("a1q_scale", "workspace13", "workspace2"),
)
_APPLY = [Seam(f"{one}.apply", _CALL) for one in (_TRITON, _TRITON_WNA16, _MARLIN)]
_ACTIVATION = [
    Seam(f"{one}.activation", ("activation", "output", "input")) for one in (_TRITON, _MARLIN)
]
_MOE_SUM = [Seam(f"{one}.moe_sum", ("input", "output")) for one in (_TRITON, _MARLIN)]
_STOCK_LORA = [Seam(f"{_MIXIN}.apply_{gemm}_lora", ("lora_context",)) for gemm in ("w13", "w2")]

SEAMS = (
    *_APPLY,
    *_ACTIVATION,
    *_MOE_SUM,
    *_STOCK_LORA,
    Seam(f"{_MIXIN}.set_lora_context"),
    Seam(f"{_MIXIN}._lora_context"),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm import stages

    for seams, decorate in (
        (_APPLY, stages.decorate_apply),
        (_ACTIVATION, stages.decorate_activation),
        (_MOE_SUM, stages.decorate_moe_sum),
        (_STOCK_LORA, stages.decorate_stock_lora),
    ):
        for seam in seams:
            patches.replace(seam, decorate)
