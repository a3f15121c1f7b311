"""Capture mixed steps in CUDA graphs. Outside them, a step with adapters waits for the CPU."""

import functools
from typing import Any

from vllm.platforms import current_platform

from moelora_patches.patching import HostMethod

MAX_GRAPH_TOKENS = 8192
_SIZE_SETTINGS = (
    "max_prefill_cudagraph_capture_tokens",
    "prefill_cudagraph_capture_token_sizes",
    "max_decode_cudagraph_capture_requests",
    "decode_cudagraph_capture_request_sizes",
    "max_cudagraph_capture_size",
    "cudagraph_capture_sizes",
)


def _has_own_limit(config: Any) -> bool:
    return current_platform.get_cudagraph_capture_defaults(config).max_prefill_tokens is not None


def decorate_set_sizes(host_set_sizes: HostMethod) -> HostMethod:
    """The user's sizes win, and so does a platform's own limit."""

    @functools.wraps(host_set_sizes)
    def set_sizes(config: Any) -> None:
        compilation = config.compilation_config
        is_unset = all(getattr(compilation, name) is None for name in _SIZE_SETTINGS)
        if config.lora_config is not None and is_unset and not _has_own_limit(config):
            compilation.max_prefill_cudagraph_capture_tokens = MAX_GRAPH_TOKENS
        host_set_sizes(config)

    return set_sizes
