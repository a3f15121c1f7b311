"""What moelora serves of vLLM's MoE layers. Everything else is refused at start, by name."""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from moelora_kernels.layer import GPT_OSS_SWIGLU, Activation
from moelora_plugin.errors import SetupError


def refusal(what: str, remedy: str) -> SetupError:
    return SetupError(
        f"moelora does not serve {what}. {remedy}, or set MOELORA=0 to use vLLM's own LoRA."
    )


def check_supported(runner: Any) -> None:
    routed = runner.routed_experts
    method = routed.quant_method
    if not isinstance(method, UnquantizedFusedMoEMethod):
        scheme = routed.quant_config.get_name() if routed.quant_config else "unknown"
        raise refusal(
            f"LoRA on quantised experts ({scheme}, {type(method).__name__})",
            "Serve the unquantised model",
        )
    backend = type(method.moe_kernel.fused_experts) if method.moe_kernel else method.experts_cls
    if backend is not TritonExperts:
        raise refusal(
            f"the experts backend {getattr(backend, '__name__', backend)}",
            "Use a device on which vLLM picks its Triton experts for LoRA",
        )
    parallel = runner.moe_config.moe_parallel_config
    # Under these, the experts see other ranks' tokens, or change places while serving.
    for is_used, name in (
        (parallel.dp_size > 1, "data parallelism"),
        (parallel.pcp_size > 1, "prefill context parallelism"),
        (parallel.is_sequence_parallel, "sequence-parallel MoE"),
        (parallel.enable_eplb, "expert load balancing (EPLB)"),
    ):
        if is_used:
            raise refusal(f"expert LoRA under {name}", "Turn it off")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("VLLM_BATCH_INVARIANT=1: its kernels change with the batch size", "Unset it")


def describe_activation(activation: Any, config: Any) -> Activation:
    """From the host's MoEActivation and its ApplyMoEActivationConfig."""
    match activation.value:
        case "silu":
            return Activation(limit=config.clamp_limit)
        case "gelu" | "gelu_tanh":
            return Activation(activation.value)
        case "swigluoai":
            return GPT_OSS_SWIGLU
        case "swigluoai_uninterleave":
            return Activation(limit=config.clamp_limit, alpha=config.alpha, beta=config.beta)
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul":
            return Activation(activation.value.removesuffix("_no_mul"), gated=False)
    raise refusal(f"experts with the activation {activation.value}", "Serve without expert LoRA")
