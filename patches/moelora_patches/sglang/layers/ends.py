"""The embedding and the head. Each rank adapts its own tokens, before the ranks join theirs."""

from collections.abc import Sequence
from typing import Any

import torch

from moelora_patches.base_copies import own_tokens
from moelora_patches.sglang.layers import ops
from moelora_plugin.adapters.base_model import LinearLayer, embedding_layer, refused_extras
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice
from moelora_plugin.pool.head_context import LogitsContext
from moelora_plugin.pool.token_contexts import EmbeddingContext
from moelora_plugin.pool.token_slots import TokenSlots


class Embedding:
    context_class = EmbeddingContext

    def __init__(self, name: str, host: Any) -> None:
        self.host, tokens, size = host, own_tokens(host), host.embedding_dim
        slices = (Slice(size, range(size)),)
        self.shard = LinearShard(tokens, slices, (), host.weight.dtype, tokens=tokens)
        self.layer = embedding_layer(name, host.org_vocab_size, size)

    def bind(self, context: EmbeddingContext) -> None:
        host_embed, add = self.host._embed_local_shard, ops.changing(context.add)

        def embed_local_shard(ids: torch.Tensor) -> torch.Tensor:
            add(ids, out := host_embed(ids))
            return out

        self.host._embed_local_shard = embed_local_shard


class Head:
    """It runs inside the CUDA graphs of decoding, where its rows are the batch's tokens."""

    context_class, adds_bias = LogitsContext, True

    def __init__(self, name: str, processor: Any, host: Any) -> None:
        self.host, self._processor, tokens = host, processor, own_tokens(host)
        inputs, slices = range(host.embedding_dim), (Slice(host.org_vocab_size, tokens),)
        self.shard = LinearShard(inputs, slices, (), host.weight.dtype, tokens=tokens)
        refused = refused_extras(has_bias=False, takes_weight=True)
        self.layer = LinearLayer(name, len(inputs), host.org_vocab_size, refused=refused)
        self._pending: list[int] | None = None  # the adapters of the rows to come
        self._by_slot: Sequence[int | None] = ()

    @property
    def is_gathered(self) -> bool:
        """Whether it gets the rows of all data-parallel ranks."""
        return self._processor.do_tensor_parallel_all_gather_dp_attn

    def follow(self, adapters: list[int] | None, by_slot: Sequence[int | None]) -> None:
        """Takes the adapter of each row, or None if the rows are the batch's tokens."""
        self._pending, self._by_slot = adapters, by_slot

    def bind(self, context: LogitsContext) -> None:
        host_compute, tokens = self._processor._compute_lm_head, context.token_slots
        rows = TokenSlots(len(tokens.slots), context.device, len(tokens.groups.bounds) - 1)
        context.base = self

        @ops.changing
        def add(x: torch.Tensor, logits: torch.Tensor) -> None:
            if context.is_adapted and self._pending is not None:
                # A long prompt's rows come in chunks, in order.
                own, self._pending = self._pending[: len(x)], self._pending[len(x) :]
                if len(own) != len(x):
                    raise RuntimeError("SGLang gave the head rows whose adapters are unknown.")
                rows.update(own, self._by_slot)
                context.token_slots = rows
            context.replace_rows(x, logits, None)
            context.finish(None, x, logits)
            context.token_slots = tokens

        def compute_lm_head(x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
            add(x, logits := host_compute(x, *arguments, **options))
            return logits

        self._processor._compute_lm_head = compute_lm_head

    @property
    def has_rows_left(self) -> bool:
        return bool(self._pending)

    # As a `BaseLinear`

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.host.weight)

    def bias(self) -> None:
        return None

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return partial
