"""A classifier's head, from the pool. vLLM picks the layer, and we give it no slots."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.lora.layers import ReplicatedLinearWithLoRA

from moelora_plugin.adapters.canonical import Classifier
from moelora_plugin.adapters.shards.classifier_shard import BIAS_COLUMNS, ClassifierShard
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.head_context import ClassifierContext
from moelora_plugin.pool.token_slots import TokenSlots


class PooledClassifier(ReplicatedLinearWithLoRA):
    """Its rows are the batch's tokens, or else its requests."""

    def __init__(
        self,
        layer: Any,
        max_loras: int,
        lora_config: Any,
        model_config: Any = None,
        *,
        is_token_level: bool = False,
    ) -> None:
        """Takes what the host's own maker of heads takes."""
        super().__init__(layer)
        self.lora_config, self._is_by_token = lora_config, is_token_level
        self._most_labels = lora_config.max_lora_cls_labels or layer.output_size
        self.shard = ClassifierShard(layer.input_size, max(layer.output_size, self._most_labels))
        self._labels: list[int] = []  # of each request

    def bind(self, name: str, pool: Pool, tokens: TokenSlots, pooler: Any) -> None:
        self._context = ClassifierContext(name, self.shard, pool)
        if self._is_by_token:
            self._rows = tokens
            pooler.pooling.output_sizes_fn = lambda: self._labels
        else:
            self._rows = TokenSlots(len(tokens.slots), pool.arena.device)
            pooler.replace_classifier(self)

    def check(self, name: str, head: Classifier, task: str) -> None:
        labels, inputs = len(head.rows), head.rows.shape[1] - BIAS_COLUMNS
        if task == "token_classify" and not self._is_by_token:
            raise AdapterError(
                f"The adapter changes the classifier head {name!r}, but vLLM classifies this "
                "model's tokens with the base's alone. Merge the adapter into its base model."
            )
        if inputs != self.shard.inputs:
            raise AdapterError(
                f"The classifier head {name!r} has {inputs} inputs, but this model's has "
                f"{self.shard.inputs}. Serve the model that it was trained on."
            )
        if head.is_whole and labels > self._most_labels:
            raise AdapterError(
                f"The classifier head {name!r} has {labels} labels, above this engine's "
                f"{self._most_labels}. Restart with --max-lora-cls-labels {labels}."
            )

    def follow(self, by_request: Sequence[int], by_slot: Sequence[int | None]) -> None:
        """Takes the adapter of each request and of each slot."""
        labels = self._context.follow(set(by_request), by_slot)
        base: int = self.output_size
        self._labels = [labels.get(number, base) for number in by_request]
        if labels and not self._is_by_token:
            self._rows.update(by_request, by_slot)

    def forward(self, input_: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        logits, context = self.base_layer(input_), self._context
        logits = logits[0] if self.base_layer.return_bias else logits
        if self._is_by_token:  # the pooler cuts each request's rows to its labels
            return context.apply(input_, logits, self._rows)
        if not context.slots:
            return logits
        if len(logits) != len(self._labels):
            raise RuntimeError(
                f"The classifier head got {len(logits)} rows for {len(self._labels)} requests. "
                "Report this model and its flags to moelora."
            )
        logits = context.apply(input_, logits, self._rows)
        if len(set(self._labels)) == 1:
            return logits[:, : self._labels[0]]
        return [row[:count] for row, count in zip(logits, self._labels, strict=True)]
