"""What moelora serves of SGLang. Everything else is refused at start, by name."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_lora, get_parallel

from moelora_plugin import settings
from moelora_plugin.errors import SetupError

# SGLang's models each scale and combine their experts in a way of their own.
_MODELS = (
    *("Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM", "Glm4MoeForCausalLM", "GptOssForCausalLM"),
    *("MixtralForCausalLM", "OlmoeForCausalLM", "GraniteMoeForCausalLM", "LLaDA2MoeModelLM"),
    *("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM"),
    "Qwen3_5MoeForConditionalGeneration",
)

# These verify as many tokens for each request, and their drafts call no layer of the target.
_DRAFTS = ("NONE", "NGRAM", "EAGLE", "EAGLE3")
_SERVED_FORMATS = "Serve an unquantised model, or one in FP8 with dynamic activation scales"


def _refuse_any(*cases: tuple[object, str, str]) -> None:
    for applies, what, remedy in cases:
        if applies:
            raise SetupError(
                f"moelora does not serve {what} on SGLang. {remedy}, or set MOELORA=0 to use "
                "SGLang's own LoRA."
            )


def check_engine(runner: Any) -> None:
    parallel, options, model = get_parallel(), runner.server_args, type(runner.model).__name__
    all_to_all, quantisation = get_moe_a2a_backend().value, runner.model_config.quantization
    is_known = model in _MODELS or settings.allows_unsupported()
    is_wide = runner.dtype == torch.float32 and torch.device(runner.device).type != "cpu"
    drafts = runner.spec_algorithm.name
    is_dense_split = parallel.moe_dense_tp_size == 1 and parallel.tp_size > 1
    _refuse_any(
        (not is_known, f"the model {model}", f"Set {settings.OPT_IN}=1 to try it"),
        (quantisation not in (None, "fp8"), f"{quantisation} quantisation", _SERVED_FORMATS),
        (is_wide, "float32 on a GPU", "Pass --dtype bfloat16"),
        (all_to_all != "none", f"the all-to-all backend {all_to_all}", "Drop --moe-a2a-backend"),
        (parallel.attn_dp_enabled, "data-parallel attention", "Turn it off"),
        (max(parallel.attn_cp_size, parallel.dcp_size) > 1, "context parallelism", "Turn it off"),
        # Dense MLPs would see one rank's share of the tokens.
        (is_dense_split, "--moe-dense-tp-size 1", "Drop it"),
        (parallel.pp_size > 1, "pipeline parallelism", "Turn it off"),
        (drafts not in _DRAFTS, f"{drafts} speculative decoding", "Choose NGRAM or EAGLE"),
        (get_lora().enable_lora_overlap_loading, "--enable-lora-overlap-loading", "Drop it"),
        (options.init_expert_location != "trivial", "--init-expert-location", "Drop it"),
        *(
            (getattr(options, name), f"--{name.replace('_', '-')}", "Drop it")
            for name in (
                *("enable_eplb", "ep_num_redundant_experts", "enable_two_batch_overlap"),
                "enable_torch_compile",
            )
        ),
    )


def _check_fp8(layer: Any) -> None:
    method, (_, hidden, width) = layer.quant_method, layer.w2_weight.shape
    held = method.get_triton_quant_info(layer)
    is_other = method.use_mxfp8 or layer.w2_weight.dtype != torch.float8_e4m3fn
    is_triton = method.runner is not None and method.runner.runner_backend.is_triton()
    rows, columns = held.block_shape or (1, 1)
    is_split = any(size % step for size in (hidden, width) for step in (rows, columns))
    _refuse_any(
        (is_other or held.a13_scale is not None, "this kind of FP8 experts", _SERVED_FORMATS),
        (not is_triton, "FP8 experts on this runner", "Pass --moe-runner-backend triton"),
        (
            is_split or getattr(held, "w2_block_shape", None),
            "FP8 blocks that tensor parallelism splits",
            "Lower --tp-size, or add --ep-size",
        ),
    )


def check_experts(layer: Any) -> None:
    config, backend = layer.moe_runner_config, getattr(layer.runner_backend, "value", "auto")
    is_plain = (
        type(layer) is FusedMoE
        and type(layer.dispatcher) is StandardDispatcher
        and type(layer.quant_method) in (UnquantizedFusedMoEMethod, Fp8MoEMethod)
        and backend in ("auto", "triton")
        and not getattr(layer, "use_intel_amx_backend", False)
    )
    has_extras = config.swiglu_limit or config.no_combine or config.apply_router_weight_on_input
    has_extras = has_extras or (config.gemm1_alpha is None) != (config.gemm1_clamp_limit is None)
    _refuse_any(
        (not is_plain, f"the experts runner {backend}", "Pass --moe-runner-backend triton"),
        (
            layer.num_fused_shared_experts > 1,
            "several shared experts in the list of routed ones",
            "Pass --disable-shared-experts-fusion",
        ),
        (
            has_extras or not config.is_gated or config.activation not in ("silu", "gelu"),
            "experts other than GPT-OSS's, or plain gated SiLU or GELU ones",
            "Serve this model on vLLM",
        ),
    )
    if type(layer.quant_method) is Fp8MoEMethod:
        _check_fp8(layer)
