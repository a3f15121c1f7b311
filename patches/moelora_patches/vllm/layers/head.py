"""LoRA on the output head, from the pool. It runs outside CUDA graphs, on the gathered logits."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_pp_group
from vllm.lora.layers import BaseLayerWithLoRA, LogitsProcessorWithLoRA
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from moelora_patches.vllm.versions import features
from moelora_plugin.adapters.shards.linear_shard import LinearShard, Slicing
from moelora_plugin.pool.head_context import HeadContext

# The batch's token that the head's first row stands for, or None if its rows are the sampled ones.
_first_token: ContextVar[int | None] = ContextVar("moelora_first_token", default=None)


@contextlib.contextmanager
def rows_from_token(first: int) -> Iterator[None]:
    before = _first_token.set(first)
    try:
        yield
    finally:
        _first_token.reset(before)


def _unwrapped(module: Any) -> Any:
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module


def remove_stock_heads(manager: Any) -> None:
    """vLLM's own has one adapter for each sampled row, which is wrong for a prompt's rows."""
    for name, wrapper in list(manager.modules.items()):
        if isinstance(wrapper, LogitsProcessorWithLoRA):
            del manager.modules[name]
            parent, _, leaf = name.rpartition(".")
            owner = manager.model.get_submodule(parent)
            owner.logits_processor = wrapper.base_layer
            setattr(owner, leaf, _unwrapped(getattr(owner, leaf)))  # wrapped too, if it is tied


def fault() -> str | None:
    """Why this engine's settings leave the adapter of a row of logits unknown."""
    config = get_current_vllm_config()
    if getattr(config.parallel_config, "enable_batch_sharded_sampling", False):
        return "batch-sharded sampling reorders the head's rows"
    is_second = getattr(config, "use_v2_model_runner", False)
    if config.speculative_config and is_second and not features.SECOND_RUNNER_MAPS_DRAFT_LOGITS:
        return "under speculative decoding, this vLLM does not say whose rows the head gets"
    return None


class Head:
    def __init__(self, name: str, processor: Any, weights: Any) -> None:
        self.name, self._processor = name, processor
        dtype = get_current_vllm_config().model_config.dtype
        shard = LinearShard.whole(weights.embedding_dim, processor.org_vocab_size, dtype)
        self.slicing = Slicing(shard)

    @classmethod
    def find(cls, model: Any) -> "Head | None":
        """None unless this rank has exactly one."""
        modules = dict(model.named_modules(remove_duplicate=False))
        processors = {m: name for name, m in modules.items() if isinstance(m, LogitsProcessor)}
        if len(processors) != 1 or not get_pp_group().is_last_rank:
            return None
        ((processor, name),) = processors.items()
        heads = {m: name for name, m in modules.items() if isinstance(m, ParallelLMHead)}
        # A model with tied weights may have only its embedding.
        usual = name.removesuffix(name.rpartition(".")[2]) + "lm_head"
        heads = heads or {m: usual for m in modules.values() if type(m) is VocabParallelEmbedding}
        if len(heads) != 1:
            return None
        ((weights, name),) = heads.items()
        return cls(usual if usual in modules else name, processor, weights)

    def bind(self, context: HeadContext) -> None:
        host_logits = self._processor._get_logits

        def get_logits(hidden_states: torch.Tensor, lm_head: Any, *rest: Any, **named: Any) -> Any:
            logits = host_logits(hidden_states, _unwrapped(lm_head), *rest, **named)
            context.add(hidden_states, logits, _first_token.get())
            return logits

        self._processor._get_logits = get_logits
