"""What moelora serves of vLLM's MoE layers. Everything else is refused at start, by name."""

from typing import Any

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from moelora_kernels.moe.layer import GPT_OSS_SWIGLU, Activation, WeightKind
from moelora_patches.vllm.layers.backends.interface import ExpertsBackend, backend_of
from moelora_patches.vllm.versions import features, moe_parts
from moelora_patches.vllm.versions.release import installed
from moelora_plugin.errors import SetupError


def refusal(what: str, remedy: str) -> SetupError:
    return SetupError(
        f"moelora does not serve {what}. {remedy}, or set MOELORA=0 to use vLLM's own LoRA."
    )


def served_backend(host_class: type) -> ExpertsBackend:
    if (backend := backend_of(host_class)) is None:
        raise refusal(
            f"the experts backend {host_class.__name__}",
            "On an NVIDIA GPU, pass --moe-backend triton for unquantised or FP8 experts, "
            "and --moe-backend marlin for others",
        )
    return backend


def weight_kind(experts: Any) -> WeightKind:
    if (kind := served_backend(type(experts)).weight_kind(experts)) is None:
        config = experts.quant_config
        raise refusal(
            f"{config.weight_quant_dtype} weights with {config.quant_dtype} activations "
            f"on {type(experts).__name__}",
            "Serve an unquantised, FP8 (e4m3fn), dynamic INT8 or weight-only quantised model",
        )
    return kind


def check_experts(experts: Any, weight_on_input: bool) -> None:
    weight_kind(experts)
    if fault := served_backend(type(experts)).fault(experts, weight_on_input):
        raise refusal(*fault)


def _check_data_parallel(kernel: Any, parallel: Any) -> None:
    if not features.GATHERS_SLOTS_WITH_TOKENS:
        raise refusal(f"data parallelism on vLLM {installed()}", "Install 0.35 or later")
    dispatcher = kernel.prepare_finalize
    moves_rows = features.SERVES_ALL_TO_ALL and parallel.use_ep
    moves_rows = moves_rows and dispatcher.activation_format.name == "Standard"
    if not (moves_rows or hasattr(dispatcher, "set_lora_context")):
        raise refusal(
            f"expert LoRA over the all-to-all backend {parallel.all2all_backend}",
            "Pass --all2all-backend allgather_reducescatter, or on 0.36 deepep_high_throughput",
        )
    is_quantised = kernel.fused_experts.quant_config.quant_dtype is not None
    if is_quantised and not (parallel.use_ep or features.GATHERS_UNQUANTISED_TOKENS):
        raise refusal(
            f"quantised activations under data parallelism on vLLM {installed()}",
            "Pass --enable-expert-parallel, or install 0.36 or later",
        )


def check_engine(config: Any) -> None:
    """Under these, layers see a part of the batch, and only in steps that no warm-up reaches."""
    parallel = config.parallel_config
    for is_used, name in (
        (config.cache_config.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill"),
        (parallel.prefill_context_parallel_size > 1, "prefill context parallelism"),
        (parallel.use_ubatching, "microbatches (--enable-dbo, --ubatch-size)"),
    ):
        if is_used:
            raise refusal(f"LoRA under {name}", "Turn it off")
    if not (config.lora_config and config.lora_config.enable_tower_connector_lora):
        return
    if getattr(config.compilation_config, "cudagraph_mm_encoder", False):
        raise refusal("LoRA on a tower that runs in CUDA graphs", "Turn off cudagraph_mm_encoder")


def check_supported(layer: Any) -> None:
    """Before the host's LoRA layer meets it, which would only assert."""
    routed, parallel = moe_parts.routed(layer), layer.moe_config.moe_parallel_config
    method = type(routed.quant_method)
    if not (features.BUILDS_KERNEL_BEFORE_LORA or method is UnquantizedFusedMoEMethod):
        raise refusal(
            f"quantised experts ({method.__name__}) on vLLM {installed()}", "Install 0.24 or later"
        )
    if parallel.use_ep and not features.HAS_EXPERT_PARALLEL_LORA:
        raise refusal(f"expert parallelism on vLLM {installed()}", "Install 0.21 or later")
    if kernel := moe_parts.kernel(layer):
        check_experts(kernel.fused_experts, routed.apply_router_weight_on_input)
    elif features.BUILDS_KERNEL_BEFORE_LORA:
        raise refusal(
            f"experts that {method.__name__} runs without a modular kernel",
            "Serve another quantisation of the model",
        )
    # Under these, the experts change places while serving, or see tokens without their slots.
    if parallel.enable_eplb:
        raise refusal("expert LoRA under expert load balancing (EPLB)", "Turn it off")
    if (
        features.HAS_SEQUENCE_PARALLEL_FLAG
        and parallel.is_sequence_parallel
        and parallel.dp_size == 1
    ):
        raise refusal("sequence-parallel MoE without data parallelism", "Turn it off")
    if parallel.dp_size > 1:
        _check_data_parallel(kernel, parallel)


def describe_activation(activation: Any, config: Any) -> Activation:
    """From the host's MoEActivation, a string before 0.17, and its settings."""
    match name := getattr(activation, "value", activation):
        case "silu":
            return Activation(limit=config.clamp_limit)
        case "gelu" | "gelu_tanh":
            return Activation(name)
        case "swigluoai":
            return GPT_OSS_SWIGLU
        case "swigluoai_uninterleave":
            return Activation(limit=config.clamp_limit, alpha=config.alpha, beta=config.beta)
        case "swiglustep" if features.LIMITS_STEP_AS_CONFIGURED or config.clamp_limit in (None, 7):
            limit = config.clamp_limit
            return Activation("silu_step", limit=7.0 if limit is None else limit)
        case "situ" if hasattr(config, "activation_situ_beta"):
            limit = config.activation_situ_linear_beta or 0
            return Activation(
                "situ", limit=limit if limit > 0 else None, alpha=config.activation_situ_beta
            )
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul":
            return Activation(name.removesuffix("_no_mul"), gated=False)
    raise refusal(f"experts with the activation {name}", "Serve without expert LoRA")
