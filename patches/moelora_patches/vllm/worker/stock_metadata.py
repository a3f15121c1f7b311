"""When the layers that stay stock need to hear of a batch. Telling them costs a GPU sync."""

from collections.abc import Sequence
from typing import Any

from vllm.lora.layers import (
    LoRAMapping,
    VocabParallelEmbeddingWithLoRA,
)


def _can_idle(layer: Any) -> bool:
    """Whether it then serves a batch of any size. vLLM's torch LoRA counts the tokens."""
    is_known = type(layer) is VocabParallelEmbeddingWithLoRA
    return is_known and hasattr(layer.punica_wrapper, "token_mapping_meta")


class StockMetadata:
    def __init__(self, layers: Sequence[Any], max_tokens: int) -> None:
        """`layers` are those that follow the language model's tokens."""
        self._can_idle = all(map(_can_idle, layers))
        self._has_layers, self.is_idle = bool(layers), not layers
        self._unwritten = max_tokens  # of the embedding's offsets, which it reads even when idle

    def mapping_for(self, mapping: LoRAMapping, adapters: Sequence[Any]) -> LoRAMapping | None:
        """What to tell the host of a batch with these adapters, if anything."""
        if not self._has_layers:
            return None
        was_idle = self.is_idle
        self.is_idle = self._can_idle and not any(adapter.loras for adapter in adapters)
        if not self.is_idle:
            return mapping
        if was_idle:
            return None
        tokens, self._unwritten = max(1, self._unwritten), 0
        return LoRAMapping((0,) * tokens, (0,), is_prefill=True)
