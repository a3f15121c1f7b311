"""Paged causal attention in plain torch, with sliding windows, sinks and a soft cap."""

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from moelora_plugin.errors import SetupError

# Bounds the score matrix of a long prefill.
_QUERIES_AT_ONCE = 256


class TorchAttentionBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Chunked local attention (Llama 4) sets an attribute, which vLLM's class does not allow.
        names = [field.name for field in dataclasses.fields(common_attn_metadata)]
        return SimpleNamespace(**{name: getattr(common_attn_metadata, name) for name in names})


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes is not None,
            "an encoder": attn_type != AttentionType.DECODER,
            "a KV cache that layers share": kv_sharing_target_layer_name is not None,
            **{name: value is not None for name, value in options.items()},
        }
        for feature, wanted in features.items():
            if wanted:
                raise SetupError(
                    f"MOELORA_CPU cannot run attention with {feature}: unset it and use a GPU."
                )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.soft_cap = logits_soft_cap
        self.sinks = sinks

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        """`kv_cache` is [blocks, KV heads, block size, key then value]."""
        output.zero_()
        if attn_metadata is None:  # A warm-up run has no cache.
            return output
        block_size = kv_cache.shape[2]
        starts = attn_metadata.query_start_loc.tolist()
        slots = attn_metadata.slot_mapping[: starts[attn_metadata.num_reqs]]
        new = torch.cat([key, value], dim=-1)[: len(slots)]
        kv_cache[slots // block_size, :, slots % block_size] = new
        for row, length in enumerate(attn_metadata.seq_lens[: attn_metadata.num_reqs].tolist()):
            blocks = attn_metadata.block_table_tensor[row]
            to_position = length - starts[row + 1]
            for start in range(starts[row], starts[row + 1], _QUERIES_AT_ONCE):
                end = min(start + _QUERIES_AT_ONCE, starts[row + 1])
                # Blocks behind the window may belong to another request by now.
                oldest = max(0, start + to_position - self.window + 1) if self.window else 0
                seen = torch.arange(oldest, end + to_position)
                cached = kv_cache[blocks[seen // block_size], :, seen % block_size]
                ages = seen[start - end :, None] - seen
                output[start:end] = self._attend(query[start:end], cached, ages)
        return output

    def _attend(self, query: Tensor, cached: Tensor, ages: Tensor) -> Tensor:
        keys, values = cached.float().split(self.head_size, dim=-1)
        grouped = query.float().unflatten(1, (self.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * self.scale
        if self.soft_cap:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        scores.masked_fill_((ages < 0) | (ages >= (self.window or math.inf)), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().view(self.num_kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values).flatten(1, 2)


class TorchAttentionBackend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchAttentionBuilder]:
        return TorchAttentionBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, ...]:
        """For the releases that ask the backend. Before 0.23 the inherited shape is another."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Empty means any."""
        return []
