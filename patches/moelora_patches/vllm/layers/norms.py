"""Norms that an adapter has trained whole. A gain for each token follows the host's norm."""

from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, get_current_vllm_config
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from moelora_patches.vllm.layers.linear.ops import new_handle
from moelora_plugin import settings
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slicing
from moelora_plugin.pool.token_contexts import NormContext

_OFFSETS = {RMSNorm: 0.0, GemmaRMSNorm: 1.0}  # what each adds to its weight


def are_served() -> bool:
    """Unasked, only where an adapter without norms pays nothing: in no graph of either kind."""
    config = get_current_vllm_config()
    modes = config.compilation_config.mode, config.compilation_config.cudagraph_mode
    is_eager = modes == (CompilationMode.NONE, CUDAGraphMode.NONE)
    is_restricted = getattr(config.lora_config, "target_modules", None) is not None
    return settings.serves_norms(default=is_eager and not is_restricted)


def is_norm(module: Any) -> bool:
    return type(module) in _OFFSETS and module._parameters.get("weight") is not None


class Norm:
    def __init__(self, module: Any) -> None:
        self.module, self.offset = module, _OFFSETS[type(module)]
        self.slicing = Slicing(LinearShard.whole(0, len(module.weight), module.weight.dtype))

    def bind(self, context: NormContext) -> None:
        context.module, context.offset = self.module, self.offset
        host_forward, handle = self.module.forward, new_handle(context, context.device)

        def forward(*arguments: Any, **options: Any) -> Any:
            result = host_forward(*arguments, **options)
            out = result[0] if isinstance(result, tuple) else result  # the other is the residual
            if torch.compiler.is_compiling():
                torch.ops.moelora.scale(handle, out)
            else:
                context.scale(out)
            return result

        self.module.forward = forward
