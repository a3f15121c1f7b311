"""Latent attention with no GPU: vLLM's own CPU backend, with its compiled parts in plain torch."""

from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
from vllm.v1.attention.ops import merge_attn_states


class TorchLatentAttention(CPUMLAImpl):
    def forward_mqa(
        self, q: Any, cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`cache` is [blocks, block size, the latent and then the rotary key]."""
        queries, size = (torch.cat(q, -1) if isinstance(q, tuple) else q), cache.shape[1]
        outputs, decode = [], metadata.decode
        for query, blocks, length in zip(
            queries, decode.block_table, decode.seq_lens, strict=False
        ):
            seen = torch.arange(int(length))
            cached = cache[blocks[seen // size], seen % size].float()
            weights = (query.float() @ cached.T * self.scale).softmax(-1)
            outputs.append(weights @ cached[:, : self.kv_lora_rank])
        return torch.stack(outputs).to(queries.dtype), None


class TorchLatentBackend(CPUMLABackend):
    @staticmethod
    def get_impl_cls() -> type[TorchLatentAttention]:
        return TorchLatentAttention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Empty means any."""
        return []


# The metadata asks this class, whatever the backend.
mla_attention.MLACommonBackend.get_supported_head_sizes = (
    TorchLatentBackend.get_supported_head_sizes
)


def _gather(*, seq_starts: Tensor, **given: Any) -> None:
    used = {name: given[name] for name in ("src_cache", "dst", "block_table", "cu_seq_lens")}
    _cpu_ops.gather_mla_context_cache_cpu(starts=seq_starts, **used)


def _merge(output: Tensor, *, output_lse: Tensor | None = None, **parts: Tensor) -> None:
    sides = (parts[f"{side}_{what}"] for side in ("prefix", "suffix") for what in ("output", "lse"))
    merge_attn_states._merge_attn_states_torch(output, *sides, output_lse, None, None)


# vLLM takes these only on a platform that calls itself a CPU, which ours must not.
vars(mla_attention).update(
    get_mla_prefill_backend=lambda config: CPUSDPAMLAPrefillBackend, merge_attn_states=_merge
)
vars(_custom_ops).update(gather_and_maybe_dequant_cache=_gather)
