"""What moelora serves of SGLang. Everything else is refused at start, by name."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_lora, get_parallel

from moelora_plugin import settings
from moelora_plugin.errors import SetupError

# SGLang's models each scale and combine their experts in a way of their own.
_MODELS = (
    *("Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM", "Glm4MoeForCausalLM", "GptOssForCausalLM"),
    *("MixtralForCausalLM", "OlmoeForCausalLM", "GraniteMoeForCausalLM", "LLaDA2MoeModelLM"),
)

# These verify as many tokens for each request, and their drafts call no layer of the target.
_DRAFTS = ("NONE", "NGRAM", "EAGLE", "EAGLE3")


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
        (quantisation, f"{quantisation} quantisation", "Serve an unquantised model"),
        (is_wide, "float32 on a GPU", "Pass --dtype bfloat16"),
        (all_to_all != "none", f"the all-to-all backend {all_to_all}", "Drop --moe-a2a-backend"),
        (parallel.attn_dp_enabled, "data-parallel attention", "Turn it off"),
        (parallel.attn_cp_size > 1, "context parallelism", "Turn it off"),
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


def check_experts(layer: Any) -> None:
    config, backend = layer.moe_runner_config, getattr(layer.runner_backend, "value", "auto")
    is_plain = (
        type(layer) is FusedMoE
        and type(layer.dispatcher) is StandardDispatcher
        and type(layer.quant_method) is UnquantizedFusedMoEMethod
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
