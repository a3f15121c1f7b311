"""LoRA on `kv_b_proj` under latent attention, in the worker.

A prefill with no cached tokens calls the layer on the batch's rows. Every other step with such an
adapter absorbs it into the query and the output, so that no cached row needs its adapter.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import attention_backends, get_parallel, get_platform, get_schedule

from moelora_patches.patching import HostMethod
from moelora_patches.sglang.layers import ops
from moelora_patches.sglang.layers.linears import Linear
from moelora_plugin.adapters.base_model import PLAIN_ONLY, LinearLayer
from moelora_plugin.pool.latent_context import LatentContext

# The host itself absorbs the layer in some of their prefills, and they never call it.
_ABSORBING = ("fa3", "flashinfer", "flashmla", "triton")


def remedy(attention: Any) -> str:
    """Empty if the layer is served. The other backends plan a prefill before we could change it."""
    if not hasattr(attention, "dispatch_attn_forward_method"):  # only DeepSeek's has LoRA's hooks
        return "Serve it on vLLM, or train without that module"
    prefill, decode = attention_backends()
    chunking = "trtllm_mla", "cutedsl_mla", *["fa4"] * get_platform().is_sm100_or_sm110
    if not {prefill, decode} <= {*_ABSORBING, *chunking, "dsa"}:
        return "Pass --attention-backend fa3, flashinfer or triton"
    plans_chunks = prefill in chunking or get_parallel().dcp_size > 1
    if plans_chunks and not get_schedule().disable_chunked_prefix_cache:
        return "Pass --disable-chunked-prefix-cache"
    if prefill == "dsa" and envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD.get() > 0:
        return "Set SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD=0"
    return "Pass --no-dcp-replicate-q-proj" if get_parallel().dcp_replicate_q_proj else ""


class Latent(Linear):
    context_class = LatentContext

    def __init__(self, name: str, host: Any, attention: Any) -> None:
        super().__init__(name, host, attention)
        self._attention = attention

    def layers(self) -> Iterator[LinearLayer]:
        return (replace(one, refused=PLAIN_ONLY) for one in super().layers())

    def bind(self, context: Any) -> None:
        super().bind(context)

        def add_to_value(latent: torch.Tensor, out: torch.Tensor) -> None:
            context.on_call(len(latent))
            by_head = out.view(*latent.shape[:2], self._attention.v_head_dim)
            context.absorb(latent, by_head, is_query=False)

        self.host.lora_backend = SimpleNamespace(
            name="moelora",
            add_to_query=ops.changing(partial(context.absorb, is_query=True)),
            add_to_value=ops.changing(add_to_value),
        )
        host_choose = self._attention.dispatch_attn_forward_method

        def dispatch_attn_forward_method(batch: Any) -> Any:
            method = host_choose(batch)
            has_cached = any(batch.extend_prefix_lens_cpu or ()) and context.is_in_batch
            return type(method).MLA if has_cached else method

        self._attention.dispatch_attn_forward_method = dispatch_attn_forward_method


def decorate_query(_: HostMethod) -> HostMethod:
    def apply_q_correction(attention: Any, query: torch.Tensor, out: torch.Tensor) -> Any:
        attention.kv_b_proj.lora_backend.add_to_query(query, out)
        return out

    return apply_q_correction


def decorate_value(_: HostMethod) -> HostMethod:
    def apply_v_correction(attention: Any, latent: torch.Tensor, out: torch.Tensor) -> Any:
        attention.kv_b_proj.lora_backend.add_to_value(latent, out)
        return out

    return apply_v_correction
