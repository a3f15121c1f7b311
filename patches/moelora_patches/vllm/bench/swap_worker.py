"""Methods added to vLLM's worker, which the swap level runs in another process."""

import contextlib
from typing import Any

import torch
from vllm.lora.layers import BaseLayerWithLoRA

from moelora_patches.vllm.bench import random_weights
from moelora_patches.vllm.bench.engine import is_served_by_moelora

_loading = contextlib.ExitStack()


class Extension:
    def init_worker_extension(self) -> None:
        """vLLM calls it before the model loads."""
        _loading.enter_context(random_weights.drawn_while_loading([]))

    def finish_random_weights(self: Any) -> None:
        _loading.close()
        random_weights.set_norms_and_embeddings(self.get_model())

    def has_moelora_layers(self: Any) -> bool:
        return is_served_by_moelora(self.get_model())

    def stock_slot_bytes(self: Any) -> int:
        """By storage, since the experts' layers also list views of their buffers."""
        storages = {
            buffer.untyped_storage().data_ptr(): buffer.untyped_storage().nbytes()
            for layer in self.get_model().modules()
            if isinstance(layer, BaseLayerWithLoRA)
            for name, buffers in vars(layer).items()
            if name.endswith("_stacked")
            for buffer in ([buffers] if isinstance(buffers, torch.Tensor) else buffers)
        }
        return sum(storages.values())
