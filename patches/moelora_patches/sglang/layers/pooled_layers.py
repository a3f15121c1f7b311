"""The model's layers on one pool, and the batch that they serve."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from moelora_kernels.kernel_set import TORCH, TRITON
from moelora_patches.sglang.layers.ends import Embedding
from moelora_patches.sglang.worker.running_model import RunningModel
from moelora_plugin import settings
from moelora_plugin.adapters.ranks import RankLimits
from moelora_plugin.adapters.shards.linear_shard import Slicing
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.binding import Bindings
from moelora_plugin.pool.token_slots import TokenSlots


class PooledLayers:
    def __init__(
        self,
        model: RunningModel,
        pool: Pool,
        limits: RankLimits,
        slots: int,
        max_tokens: int,
        is_invariant: bool = False,
    ) -> None:
        device, is_interpreted = (
            pool.arena.device,
            settings.cpu_mode() is settings.CpuMode.INTERPRET,
        )
        self.kernels = TORCH if device.type == "cpu" and not is_interpreted else TRITON
        self._tokens, self._max_tokens = TokenSlots(max_tokens, device, slots), max_tokens
        self.bindings = bindings = Bindings(pool, self._tokens, self.kernels, is_invariant)
        self._model, self._adapted = model, frozenset[str]()
        self._called: set[str] = set()
        self._count = 0
        self.loaded: Callable[[], frozenset[str]] = frozenset  # the layers that adapters have
        self.bypassed: set[str] = set()  # by CUDA graphs
        for name, layer in model.others.items():
            bindings.bind_linear(
                name, layer, Slicing(layer.shard), limits.rank, layer.context_class
            )
        for name, experts in model.experts.items():
            bindings.bind_experts(name, experts, limits, lacks_stages=True)
        for name, context in bindings.contexts.items():
            context.has_graphs_without_adapters = False
            context.on_call = partial(self._note_call, name)

    def _note_call(self, name: str, rows: int) -> None:
        self._called.add(name)

    def assign(
        self, token_adapters: Sequence[int], by_slot: Sequence[int | None], adapted: frozenset[str]
    ) -> None:
        """`adapted` names the layers that the batch's adapters have weights for."""
        if len(token_adapters) > self._max_tokens:
            raise RuntimeError(
                f"A batch has {len(token_adapters)} tokens, where moelora expected at most "
                f"{self._max_tokens}. Raise --max-prefill-tokens."
            )
        self._tokens.update(token_adapters, by_slot)
        self._count = len(token_adapters)
        if adapted != self._adapted:
            self._adapted = adapted
            self.bindings.mark_adapted(adapted)

    def guard(self, model: torch.nn.Module) -> None:
        """The host has fused paths that read a layer's weights directly, and so skip its LoRA."""
        host_forward, head = model.forward, self._model.head
        # A request may bring embeddings in place of tokens.
        embeddings = {name for name, one in self._model.ends.items() if isinstance(one, Embedding)}

        @functools.wraps(host_forward)
        def forward(input_ids: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            if self._adapted and len(input_ids) != self._count:
                raise RuntimeError("SGLang changed a batch after it had named the adapters.")
            self._called.clear()
            output = host_forward(input_ids, *arguments, **options)
            is_captured = input_ids.is_cuda and torch.cuda.is_current_stream_capturing()
            skipped = self._adapted - self._called - embeddings
            if is_captured:
                self.bypassed |= self._model.others.keys() - self._called
                skipped = self.loaded() & self.bypassed
            elif head and head.has_rows_left and head.layer.name in self._adapted:
                skipped |= {head.layer.name}
            if skipped:
                raise RuntimeError(
                    f"SGLang computed {min(skipped)} in a way that moelora cannot add LoRA to. "
                    "Turn off the fusion that covers this layer, or set MOELORA=0."
                )
            return output

        model.forward = forward
