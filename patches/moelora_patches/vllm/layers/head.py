"""LoRA on the output head, from the pool. It runs outside CUDA graphs, on the gathered logits."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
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

from moelora_patches.base_copies import own_tokens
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
        self.name, self.weights, self._processor = name, weights, processor
        dtype = get_current_vllm_config().model_config.dtype
        shard = LinearShard.whole(weights.embedding_dim, processor.org_vocab_size, dtype)
        own, vocabulary = own_tokens(weights), processor.org_vocab_size
        self.slicing = Slicing(replace(shard, tokens=range(own.start, min(own.stop, vocabulary))))
        self._host_logits, self._has_run = processor._get_logits, False

    @classmethod
    def find(cls, model: Any) -> "Head | None":
        """None unless this rank has exactly one."""
        modules = dict(model.named_modules(remove_duplicate=False))
        processors = {m: name for name, m in modules.items() if isinstance(m, LogitsProcessor)}
        if len(processors) != 1 or not get_pp_group().is_last_rank:
            return None
        ((processor, name),) = processors.items()
        usual = name.removesuffix(name.rpartition(".")[2]) + "lm_head"
        if isinstance(weights := modules.get(usual), VocabParallelEmbedding):
            return cls(usual, processor, weights)
        heads = {m: name for name, m in modules.items() if isinstance(m, ParallelLMHead)}
        # A model with tied weights may have only its embedding.
        heads = heads or {m: usual for m in modules.values() if type(m) is VocabParallelEmbedding}
        if len(heads) != 1:
            return None
        ((weights, name),) = heads.items()
        return cls(name, processor, weights)

    def bind(self, context: HeadContext) -> None:
        processor = self._processor
        host_gather, host_forward = processor._gather_logits, processor.forward
        context.base, ungathered = self, list[tuple[torch.Tensor, Any]]()

        def replace_rows(logits: torch.Tensor) -> torch.Tensor:
            if ungathered:
                x, bias = ungathered.pop()
                context.replace(x, logits, bias, _first_token.get())
            return logits

        def get_logits(hidden_states: torch.Tensor, lm_head: Any, *rest: Any, **named: Any) -> Any:
            if not (context.is_adapted or context.on_call or context.needs_compiling):
                return self._host_logits(hidden_states, _unwrapped(lm_head), *rest, **named)
            ungathered[:] = [(hidden_states, rest[0] if rest else named.get("embedding_bias"))]
            logits = self._host_logits(hidden_states, _unwrapped(lm_head), *rest, **named)
            context.add(hidden_states, replace_rows(logits), _first_token.get())
            self._has_run = True
            return logits

        def forward(*arguments: Any, **options: Any) -> Any:
            if not (context.is_adapted or context.on_call):
                return host_forward(*arguments, **options)
            # Inkling's multiplies by the weight itself, unless this tells it of a LoRA layer.
            self._has_run, vars(processor)["base_layer"] = False, processor
            try:
                logits = host_forward(*arguments, **options)
            finally:
                del vars(processor)["base_layer"]
            if context.is_adapted and not self._has_run:
                raise RuntimeError(
                    "vLLM computed the logits in a way that moelora cannot add LoRA to. "
                    "Report this model and its flags to moelora."
                )
            return logits

        processor._get_logits, processor.forward = get_logits, forward
        processor._gather_logits = lambda logits: host_gather(replace_rows(logits))

    # As a `BaseLinear`, on the gathered logits

    adds_bias = True

    def multiply(self, x: torch.Tensor) -> torch.Tensor | None:
        return self._host_logits(x, self.weights, None)

    def bias(self) -> torch.Tensor | None:
        if (own := getattr(self.weights, "bias", None)) is None:
            return None
        logits = self._host_logits(own.new_zeros(1, self.weights.embedding_dim), self.weights, own)
        return None if logits is None else logits[0]

    def sum_over_inputs(self, partial: torch.Tensor) -> torch.Tensor:
        return partial
