"""What moelora serves of SGLang. Everything else is refused at start, by name."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_exec, get_parallel

from moelora_plugin.compat import sweep_result
from moelora_plugin.errors import SetupError

# The sweep cannot score a diffusion model, so this one has tests of its own.
_NOT_SWEPT = "LLaDA2MoeModelLM"

# These verify as many tokens for each request. Their drafts call at most the target's embedding.
_DRAFTS = ("NONE", "NGRAM", "EAGLE", "EAGLE3", "DFLASH", "DSPARK")
_GATED, _UNGATED = ("silu", "gelu", "gelu_tanh", "situ"), ("silu", "gelu", "relu2")
_FORMATS = (
    *(None, "fp8", "w8a8_fp8", "w8a8_int8", "compressed-tensors", "mxfp4", "modelopt_fp4"),
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "blockwise_int8", "modelopt_mixed"),
    "minimax_m3_nvfp4",
)
_OTHER_FORMAT = "Serve a checkpoint in 16 bits, FP8, INT8, INT4, MXFP4 or NVFP4"
# The runner of each method or scheme of experts. These keep the checkpoint's order of channels,
# which a comparison of outputs would not show.
_RUNNERS = {
    **dict.fromkeys(("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "MoeWNA16Method"), "triton"),
    **dict.fromkeys(("W8A8FP8MoEMethod", "W8A8Int8MoEMethod", "BlockInt8MoEMethod"), "triton"),
    **dict.fromkeys(("CompressedTensorsW8A8Fp8MoE", "CompressedTensorsWNA16TritonMoE"), "triton"),
    **dict.fromkeys(("AWQMoEScheme", "GPTQMarlinMoEScheme", "CompressedTensorsWNA16MoE"), "marlin"),
    **dict.fromkeys(("Mxfp4MoEMethod", "Mxfp4MarlinMoEMethod"), "marlin"),
    **dict.fromkeys(("ModelOptNvFp4FusedMoEMethod", "MiniMaxM3Nvfp4MoE"), "marlin"),
}


def refuse_any(*cases: tuple[object, str, str]) -> None:
    for applies, what, remedy in cases:
        if applies:
            raise SetupError(
                f"moelora does not serve {what} on SGLang. {remedy}, or set MOELORA=0 to use "
                "SGLang's own LoRA."
            )


def is_swept(model: Any) -> bool:
    """Then the sweep vouches for the layouts that the start does not check."""
    runs = (run for one in sweep_result.load("sglang").values() for run in one.runs.values())
    return type(model).__name__ in {_NOT_SWEPT, *(run.model_class for run in runs if run.passed)}


def check_engine(runner: Any) -> None:
    parallel, options = get_parallel(), runner.server_args
    all_to_all, quantisation = get_moe_a2a_backend().value, runner.model_config.quantization
    has_experts = any(isinstance(one, FusedMoE) for one in runner.model.modules())
    is_wide = runner.dtype == torch.float32 and torch.device(runner.device).type != "cpu"
    drafts = runner.spec_algorithm.name
    refuse_any(
        (quantisation == "inkling2", "Inkling2", "Serve this model on vLLM"),
        (quantisation not in _FORMATS, f"{quantisation} quantisation", _OTHER_FORMAT),
        (is_wide and has_experts, "experts in float32 on a GPU", "Pass --dtype bfloat16"),
        (all_to_all != "none", f"the all-to-all backend {all_to_all}", "Drop --moe-a2a-backend"),
        (
            parallel.attn_dp_enabled and parallel.attn_tp_size > 1,
            "attention that is both data-parallel and tensor-parallel",
            "Make --attn-dp-size equal to --tp-size",
        ),
        (parallel.attn_cp_size > 1, "context parallelism in prefills", "Turn it off"),
        (
            parallel.enable_dp_attention_local_control_broadcast,
            "data-parallel ranks that take their commands apart",
            "Drop --dwdp-size and elastic expert parallelism",
        ),
        (drafts not in _DRAFTS, f"{drafts} speculative decoding", "Choose NGRAM or EAGLE"),
        (options.init_expert_location != "trivial", "--init-expert-location", "Drop it"),
        *(
            (getattr(options, name), f"--{name.replace('_', '-')}", "Drop it")
            for name in ("enable_eplb", "ep_num_redundant_experts", "enable_two_batch_overlap")
        ),
    )


def splits_dense_tokens() -> bool:
    """Whether each rank runs the dense MLPs whole, on its share of the batch."""
    return get_parallel().moe_dense_tp_size == 1 and get_parallel().attn_tp_size > 1


def prefill_graph_sizes() -> list[int]:
    """In tokens. As in the host's own LoRA, none under data-parallel attention or diffusion."""
    config = get_exec().graph.cuda_graph_config.prefill
    is_eager = get_parallel().attn_dp_enabled or get_exec().dllm.dllm_algorithm is not None
    is_captured = config.backend in (Backend.BREAKABLE, Backend.FULL) and not is_eager
    return list(config.bs or ()) if is_captured else []


def has_full_prefill_graphs() -> bool:
    return bool(get_exec().graph.cuda_graph_config.prefill.backend == Backend.FULL)


def is_plain_moe(module: Any) -> bool:
    """Other subclasses have a forward of their own. They run without LoRA."""
    return type(module) is FusedMoE or type(module).__name__ == "InklingSharedFusedMoE"


def runner_of(layer: Any) -> str:
    return getattr(layer.runner_backend, "value", "triton").replace("auto", "triton")


def _check_weights(layer: Any) -> None:
    method, runner = getattr(layer, "scheme", None) or layer.quant_method, runner_of(layer)
    name, down = type(method).__name__, getattr(layer, "w2_weight", None)
    # In an FP8 checkpoint, each runner has a method of its own for MXFP4 experts.
    is_mxfp4 = name.startswith("Mxfp4") or getattr(method, "is_fp4_expert", False)
    wanted = "marlin" if is_mxfp4 else _RUNNERS.get(name)
    is_narrow = is_mxfp4 and layer.params_dtype == torch.float16  # Marlin has no such GEMM
    is_other = getattr(method, "use_mxfp8", False)
    is_other = is_other or getattr(down, "dtype", None) == torch.float8_e4m3fnuz
    is_plain = type(layer.dispatcher) is StandardDispatcher
    is_plain = is_plain and not getattr(layer, "use_intel_amx_backend", False)
    refuse_any(
        (is_other or not wanted, f"this kind of experts ({name})", _OTHER_FORMAT),
        (
            not is_plain or runner != wanted or _RUNNERS.get(name) != wanted,
            f"the experts runner {runner} with these weights",
            f"Pass --moe-runner-backend {wanted}",
        ),
        (is_narrow, "MXFP4 with float16", "Pass --dtype bfloat16"),
        (
            runner == "triton" and not hasattr(method, "get_triton_quant_info"),
            f"this release's {name} experts",
            "Upgrade SGLang to 1.0",
        ),
    )


def check_experts(layer: Any) -> None:
    _check_weights(layer)
    config = layer.moe_runner_config
    has_limit = config.gemm1_clamp_limit is not None
    functions = _GATED if config.is_gated else _UNGATED
    has_extras = config.no_combine or (config.apply_router_weight_on_input and config.top_k != 1)
    has_extras = has_extras or (has_limit and not config.is_gated)
    refuse_any(
        (
            layer.num_fused_shared_experts > 1,
            "several shared experts in the list of routed ones",
            "Pass --disable-shared-experts-fusion",
        ),
        (
            has_extras or config.activation not in functions,
            f"this kind of {config.activation} experts",
            "Serve this model on vLLM",
        ),
    )
