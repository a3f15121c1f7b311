"""Adapters on the embedding, from the pool. Each rank holds those of its own tokens."""

import functools
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.distributed.parallel_state import get_pp_group
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from moelora_patches.base_copies import own_tokens
from moelora_patches.vllm.layers.linear.ops import new_handle
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slice, Slicing
from moelora_plugin.pool.token_contexts import EmbeddingContext


def _dtype(module: Any) -> torch.dtype:
    return getattr(module, "params_dtype", get_current_vllm_config().model_config.dtype)


def _is_plain(module: Any) -> bool:
    """Any other kind is left to the host's own LoRA."""
    if type(module) is not VocabParallelEmbedding or hasattr(module, "embed_scale"):
        return False
    is_summed = getattr(module, "reduce_results", True)
    is_summed &= module.tp_size == get_tensor_model_parallel_world_size()
    is_whole = module.num_embeddings == module.org_vocab_size and _dtype(module).itemsize > 1
    return is_whole and (module.tp_size == 1 or is_summed)


def find(model: nn.Module) -> tuple[str, Any] | None:
    """In a model that has no LoRA layers yet."""
    found = {name: one for name, one in model.named_modules() if _is_plain(one)}
    found = {name: found[name] for name in found if standard_name(name) == "embed_tokens"} or found
    return found.popitem() if len(found) == 1 and get_pp_group().is_first_rank else None


class Embedding(BaseLayerWithLoRA):
    def __init__(self, name: str, base_layer: Any) -> None:
        super().__init__()
        self.name, self.base_layer = name, base_layer
        tokens, size = own_tokens(base_layer), base_layer.embedding_dim
        slices, dtype = (Slice(size, range(size)),), _dtype(base_layer)
        self.slicing = Slicing(LinearShard(tokens, slices, (), dtype, tokens=tokens))
        self._first, self._end = tokens.start, tokens.stop

    def __getattr__(self, name: str) -> Any:
        """Models read its weight, and tied ones compute logits with it."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    def install(self, manager: Any) -> None:
        """In place of the layer, and of the host's own wrapper if it has made one."""
        model, base = manager.model, self.base_layer
        replaced = {base}
        for name in [n for n, one in manager.modules.items() if one.base_layer is base]:
            replaced.add(manager.modules.pop(name))
        for owner in list(model.modules()):
            for leaf, child in list(owner._modules.items()):
                if child in replaced and owner not in replaced:
                    setattr(owner, leaf, base if leaf == "lm_head" else self)
        if hasattr(model, "embed_multimodal"):
            model.embed_multimodal = self._pausing(model.embed_multimodal)

    def _pausing(self, encode: Any) -> Any:
        """Some encoders look up tokens of their own, whose adapter is unknown."""

        @functools.wraps(encode)
        def embed_multimodal(*arguments: Any, **options: Any) -> Any:
            self._context.is_paused = True
            try:
                return encode(*arguments, **options)
            finally:
                self._context.is_paused = False

        return embed_multimodal

    def bind(self, context: EmbeddingContext) -> None:
        self._context, self._handle = context, new_handle(context, context.device)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        base = self.base_layer
        if base.tp_size == 1:
            out = base(ids)
        else:  # the host's forward would add up the ranks' rows before ours are in
            is_own = (ids >= self._first) & (ids < self._end)
            rows = base.quant_method.embedding(base, ((ids - self._first) * is_own).long())
            out = torch.where(is_own[..., None], rows, 0)
        if torch.compiler.is_compiling():
            torch.ops.moelora.embed(self._handle, ids, out)
        else:
            self._context.add(ids, out)
        return out if base.tp_size == 1 else tensor_model_parallel_all_reduce(out)
