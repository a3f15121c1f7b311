"""The platform class. vLLM loads it half-way through its own imports, so most are deferred."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

from moelora_patches.vllm.versions import features
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import CpuMode, cpu_mode, is_selected

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Older releases leave the default to the platform.
_BLOCK_SIZE = 16


class NoGpuPlatform(CpuPlatform):
    # As CPU or OOT, vLLM would leave the MoE code that it runs on a GPU.
    _enum = PlatformEnum.UNSPECIFIED
    # Inductor would need a C++ compiler.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        from moelora_patches.vllm.cpu.ops import stand_ins

        stand_ins.install()
        if features.PINS_WITHOUT_ASKING:
            from vllm.utils.torch_utils import async_tensor_h2d

            async_tensor_h2d.__defaults__ = (False,)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The inherited ones tune for triton-cpu, which is not in use."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Our attention takes any block size."""

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        """vLLM's expert LoRA sizes its grid by it, and older releases have none for CPUs."""
        return torch.get_num_threads()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return cpu_mode() is CpuMode.TORCH

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        if any(getattr(one, "use_mla", False) for one in (*args, *kwargs.values())):
            return "moelora_patches.vllm.cpu.ops.latent_attention.TorchLatentBackend"
        return "moelora_patches.vllm.cpu.ops.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "moelora_patches.vllm.cpu.communicator.GlooCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        if cpu_mode() is CpuMode.INTERPRET:
            return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
        if features.HAS_RIGHT_TORCH_LORA:
            return super().get_punica_wrapper()
        return "moelora_patches.vllm.cpu.ops.stock_lora.TorchPunicaWrapper"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        # Every layer then takes its plain torch forward.
        compilation.custom_ops = ["none"]
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if not features.APPLIES_PLATFORM_DEFAULTS:
            cls.apply_config_platform_defaults(vllm_config)
        if vllm_config.cache_config.block_size is None:
            vllm_config.cache_config.block_size = _BLOCK_SIZE
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "moelora_patches.vllm.cpu.worker.NoGpuWorker"
        parallel.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
            _refuse_what_needs_a_gpu(vllm_config)
            _refuse_what_the_mode_lacks(vllm_config)


def _is_recurrent(model: Any) -> bool:
    """A model of a hybrid family may still have no such layer."""
    kinds = getattr(model.hf_text_config, "layer_types", None) or ["unknown"]
    is_plain = set(kinds) <= {"attention", "full_attention", "mlp", "moe"}
    return model.is_attention_free or (model.is_hybrid and not is_plain)


def _refuse_what_needs_a_gpu(config: "VllmConfig") -> None:
    model = config.model_config
    cache_dtype = config.cache_config.cache_dtype
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    lacking = {
        f"{model.quantization} quantisation": model.quantization is not None,
        f"a {cache_dtype} KV cache": cache_dtype != "auto",
        "sparse latent attention (MLA)": model.use_mla and is_sparse,
        "latent attention (MLA) before 0.35": model.use_mla
        and not features.HAS_CPU_LATENT_ATTENTION,
        "Mamba or linear-attention layers": _is_recurrent(model),
        "speculative decoding, except with MOELORA_CPU=interpret": bool(config.speculative_config)
        and cpu_mode() is CpuMode.TORCH,
    }
    for feature, wanted in lacking.items():
        if wanted:
            raise SetupError(f"MOELORA_CPU cannot run {feature}: unset it and use a GPU.")


def _refuse_what_the_mode_lacks(config: "VllmConfig") -> None:
    model, lora = config.model_config, config.lora_config
    if cpu_mode() is CpuMode.INTERPRET:
        if torch.bfloat16 in (model.dtype, lora and lora.lora_dtype):
            raise SetupError(
                "Triton's interpreter computes bfloat16 wrongly: use --dtype float16 "
                "(and no other --lora-dtype) with MOELORA_CPU=interpret, or set MOELORA_CPU=1."
            )
    elif lora is not None and model.is_moe and not is_selected():
        raise SetupError(
            "Stock vLLM has no plain torch LoRA for experts: set MOELORA=1, or run stock LoRA "
            "with MOELORA_CPU=interpret and --dtype float16."
        )
