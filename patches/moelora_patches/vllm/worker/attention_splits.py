"""Keep FlashAttention 3's fixed KV splits to the steps that may be in a full CUDA graph.

vLLM fixes 32 splits for every step up to its largest graph, and each has a float32 copy of the
output. At 8192 tokens and 32 heads that is 4 GiB. Between piecewise graphs, attention needs none.
"""

import functools
from typing import Any

from vllm.config import CUDAGraphMode

from moelora_patches.patching import HostMethod

_USUAL_GRAPH_TOKENS = 512  # up to here, steps stay as vLLM's defaults run them


def _most_tokens_in_a_full_graph(config: Any) -> int:
    """A wider graph would be captured with the splits of its dummy batch, and compute wrongly."""
    tokens = config.scheduler_config.max_num_seqs * config.uniform_decode_query_len
    return 2 * tokens if config.speculative_config else tokens  # a draft may add its own


def decorate_builders(host_create: HostMethod) -> HostMethod:
    @functools.wraps(host_create)
    def create_metadata_builders(group: Any, vllm_config: Any, *rest: Any, **options: Any) -> None:
        host_create(group, vllm_config, *rest, **options)
        if vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.FULL_AND_PIECEWISE:
            return
        limit = max(_USUAL_GRAPH_TOKENS, _most_tokens_in_a_full_graph(vllm_config))
        for builder in group.metadata_builders:
            if (getattr(builder, "max_cudagraph_size", None) or 0) > limit:
                builder.max_cudagraph_size = limit

    return create_metadata_builders
