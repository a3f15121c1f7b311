"""LoRA on `kv_b_proj` under latent attention, which holds the layer from before it was wrapped.

Decoding absorbs it into the query and the output. A prefill calls it on the batch's later tokens,
and then on each chunk of cached tokens, which belong to a request and not to the batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from moelora_kernels.linear.layer import TokenGroups
from moelora_patches.vllm.layers.linear.ops import LinearContext
from moelora_patches.vllm.versions import features
from moelora_plugin.pool import latent_context

# The modules whose `forward_mha` calls the layer in that order.
_KNOWN_PREFILLS = ("mla_attention", "sparse_mla_attention", "triton_mla")
_PATHS = ("forward", "forward_impl", "_apply_lora_projection")
_GROUPS = "_moelora_groups"  # on a step's metadata, which its layers share


class LatentContext(LinearContext, latent_context.LatentContext):
    pass


def attention_layers(model: Any) -> dict[Any, Any]:
    """By their `kv_b_proj`, in a model that has no LoRA layers yet."""
    return {
        module.impl.kv_b_proj: module
        for module in model.modules()
        if hasattr(getattr(module, "impl", None), "kv_b_proj")
    }


def fault(attention: Any) -> str | None:
    if not features.HOOKS_ABSORBED_ATTENTION:
        return "before 0.35, vLLM's latent attention leaves it out, unless VLLM_MLA_DISABLE=1"
    if get_current_vllm_config().parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism reorders its rows"
    prefill = type(attention.impl).forward_mha.__module__.rpartition(".")[2]
    owners = {
        getattr(type(attention), one, object).__qualname__.partition(".")[0] for one in _PATHS
    }
    is_known = owners == {"MLAAttention"} and prefill in _KNOWN_PREFILLS
    return None if is_known else "this model or attention backend applies it in a way of its own"


def _groups_of_calls(context: LatentContext, metadata: Any) -> list[TokenGroups]:
    if not hasattr(metadata, _GROUPS):
        prefill = metadata.prefill
        slots = context.token_slots.slots[metadata.num_decode_tokens : metadata.num_actual_tokens]
        by_request = slots[prefill.query_start_loc[:-1].clamp(max=len(slots) - 1)]
        chunks = prefill.chunked_context.chunks if prefill.chunked_context else ()
        calls = [slots, *(by_request[one.request_slice][one.token_to_seq] for one in chunks)]
        setattr(
            metadata, _GROUPS, [latent_context.group_rows(rows, context.slots) for rows in calls]
        )
    return getattr(metadata, _GROUPS)


def _out_of_order() -> RuntimeError:
    return RuntimeError(
        "Latent attention called kv_b_proj on rows whose adapters are unknown. "
        "Report this model and its flags to moelora."
    )


class _InPrefill:
    """Stands for the layer during one prefill."""

    def __init__(self, layer: Any, context: LatentContext, calls: Iterator[TokenGroups]) -> None:
        self._layer, self._context, self._calls = layer, context, calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: torch.Tensor) -> Any:
        result, groups = self._layer(x), next(self._calls, None)
        if groups is None or len(groups.tokens) != len(x):
            raise _out_of_order()
        self._context.expand(x, result[0], groups)
        return result


class Latent:
    def __init__(self, attention: Any, wrapper: Any) -> None:
        self._attention, self._wrapper = attention, wrapper

    def bind(self, context: LatentContext) -> None:
        self._wrapper.bind(context)
        impl, layer = self._attention.impl, self._attention.impl.kv_b_proj
        host_prefill, has_query = impl.forward_mha, [False]

        def absorb(x: torch.Tensor, out: torch.Tensor, *, is_query: bool) -> None:
            if context.on_call and has_query[0] and not is_query:
                context.on_call(len(out))
            has_query[0] = is_query
            context.absorb(x.transpose(0, 1), out, is_query)

        def forward_mha(q: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            if context.on_call:
                context.on_call(len(q))
            if not context.is_in_batch:
                return host_prefill(q, *arguments, **options)
            calls = iter(_groups_of_calls(context, arguments[3]))
            impl.kv_b_proj = _InPrefill(layer, context, calls)
            try:
                result = host_prefill(q, *arguments, **options)
            finally:
                impl.kv_b_proj = layer
            if next(calls, None):
                raise _out_of_order()
            return result

        self._attention._apply_lora_projection, impl.forward_mha = absorb, forward_mha
