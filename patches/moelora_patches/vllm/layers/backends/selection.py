"""Lets vLLM pick a driven backend under LoRA, where we serve it. Else it goes down its list."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.utils import quant_utils

from moelora_patches.patching import HostMethod
from moelora_patches.vllm.layers.backends.interface import DrivenBackend, backend_of

logger = init_logger("vllm.moelora")


def _dtypes(weights: Any) -> tuple[torch.dtype, ...]:
    """Those of the activations that we serve with the host's QuantKey."""
    if weights in (quant_utils.kMxfp4Static, quant_utils.kNvfp4Static):
        return (torch.bfloat16,)
    is_int4 = weights is not None and getattr(weights.dtype, "size_bits", None) == 4
    return (torch.bfloat16, torch.float16) if is_int4 else ()


def _obstacle(config: Any, activations: Any) -> str | None:
    asked, _ = user_activation_override("moe", get_current_vllm_config_or_none())
    if activations or asked or config.qat_activation_key or envs.VLLM_STRICT_QUANT_SCHEME:
        return "the activations may have to be quantised"
    if config.experts_per_token == 1:  # as in Llama 4; the config does not say more
        return "the router weight may be on the input"
    parallel = config.moe_parallel_config
    if parallel.dp_size > 1 or parallel.use_all2all_kernels or envs.VLLM_BATCH_INVARIANT:
        return "it has not been tested under data parallelism or batch invariance"
    return None


def decorate_is_supported(host_check: HostMethod) -> Any:
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        asked = cls, moe_config, weight_key, activation_key, activation_format
        if not moe_config.is_lora_enabled:
            return host_check(*asked)
        backend = backend_of(cls)
        if not (isinstance(backend, DrivenBackend) and moe_config.in_dtype in _dtypes(weight_key)):
            return False, "kernel does not support LoRA"
        if not (verdict := host_check(*asked))[0]:
            return verdict
        activations = cls.executed_activation_key(weight_key, activation_key)
        if weight_key == quant_utils.kMxfp4Static:
            activations = None  # after loading it asks again, with any that the class could take
        if why := _obstacle(moe_config, activations) or backend.obstacle(moe_config):
            logger.info_once("moelora passes over %s for the experts: %s.", backend.name, why)
            return False, f"moelora passes over it: {why}"
        logger.info_once("moelora keeps %s for the experts.", backend.name)
        return verdict

    return staticmethod(is_supported_config)


def decorate_gemm_type(host_type: HostMethod) -> HostMethod:
    """Under expert parallelism the host prefers Humming's grouped GEMM, whose rows are sorted."""

    @functools.wraps(host_type)
    def gemm_type(moe_config: Any = None) -> str:
        return host_type(None if moe_config and moe_config.is_lora_enabled else moe_config)

    return gemm_type


def decorate_conversion(host_convert: HostMethod) -> HostMethod:
    """A checkpoint's own activation format shows only here. Marlin would ignore it too."""

    @functools.wraps(host_convert)
    def convert(*, layer: Any, input_schema: Any, **named: Any) -> Any:
        if layer.moe_config.is_lora_enabled:
            from vllm.utils.humming import HummingInputSchema

            input_schema = HummingInputSchema()
        return host_convert(layer=layer, input_schema=input_schema, **named)

    return convert
