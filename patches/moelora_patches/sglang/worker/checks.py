"""Finds the layers that SGLang computes without calling them, or on other rows than the batch's.

The start checks a decode step and a prefill, and then every eager step and capture is watched.
A layer with a fault takes no adapter from then on. One that a prefill graph lacks only keeps its
adapters' prefills out of the graphs.
"""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Set
from functools import partial
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel

from moelora_patches.sglang.layers.ends import Embedding
from moelora_patches.sglang.layers.latent import Latent
from moelora_patches.sglang.layers.pooled_layers import PooledLayers
from moelora_patches.sglang.layers.support import (
    has_full_prefill_graphs,
    refuse_any,
    splits_dense_tokens,
)
from moelora_patches.sglang.worker.running_model import RunningModel

logger = logging.getLogger("sglang.moelora")

_UNCALLED = "SGLang does not call that layer in every step"
_OTHER_ROWS = "SGLang gives that layer other rows than the batch's tokens"
_FUSED_NORM = "SGLang runs that norm inside another kernel, or on other rows than the tokens"
_PROMPT_TOKENS = 33  # past the sizes of decoding's own fusions

_Calls = dict[str, set[int]]  # the numbers of rows that each layer has got


def _has_cached_rows(batch: Any) -> bool:
    """By both of the figures with which the host picks a full prefill graph."""
    agreed = getattr(batch, "dp_prefill_cuda_graph_max_prefix_len", 0)
    return bool(agreed) or any(batch.extend_prefix_lens_cpu or ())


class Checks:
    """`misplaced` has the causes that the layout probe found, by layer."""

    def __init__(
        self, host_model: Any, model: RunningModel, layers: PooledLayers, misplaced: dict[str, str]
    ) -> None:
        self._model, self._layers, self._misplaced = model, layers, misplaced
        self._faults: dict[str, str] = {}
        self.unconfirmed: dict[str, str] = {}  # likewise, but the next update may confirm them
        self._called: _Calls | None = None  # within a forward; a draft model may share layers
        self._in_graphs: set[str] | None = None  # the layers that every prefill graph serves
        self.is_starting = self._is_replaying = False
        self._splits_dense = splits_dense_tokens()  # then the host pads a batch to share it out
        # A request may bring embeddings in place of tokens.
        self._optional = {name for name, one in model.ends.items() if isinstance(one, Embedding)}
        self._latent = {name for name, one in model.linears.items() if isinstance(one, Latent)}
        self._expanded: set[str] = set()  # those that a prefill graph calls, and does not absorb
        self._with_own_rows = {*model.ends, *self._latent}
        for name, context in layers.bindings.contexts.items():
            context.on_call = partial(self._note_call, name)
        for name, cause in misplaced.items():
            self._note_faults([name], cause)
        host_model.forward = self._watch(host_model.forward)

    @property
    def has_faults(self) -> bool:
        return bool(self._faults or self.unconfirmed)

    def fault_in(self, names: Set[str]) -> str | None:
        """Why an adapter with these layers cannot be served."""
        causes = self.unconfirmed | self._faults
        if not (faulty := causes.keys() & names):
            return None
        name, remedy = min(faulty), "Turn off the fusion that covers it"
        cause = causes[name]
        if name not in self._faults:
            remedy = "Send all the base's weights first, start from a checkpoint"
        elif name in self._misplaced:
            remedy = "Serve it on vLLM"
        elif name in self._model.norms:  # no flag turns these fusions off
            cause, remedy = _FUSED_NORM, "Serve it on vLLM"
        elif self._splits_dense and cause == _OTHER_ROWS:
            remedy = "Drop --moe-dense-tp-size 1"
        return (
            f"The adapter has weights for {name!r}, but {cause}. "
            f"{remedy}, or train without that module."
        )

    def _note_faults(self, names: Iterable[str], cause: str) -> None:
        for name in names:
            self._faults.setdefault(name, cause)
            self._layers.bindings.contexts[name].is_served = False

    def _note_call(self, name: str, rows: int) -> None:
        if self._called is not None:
            self._called.setdefault(name, set()).add(rows)
            tokens = self._layers.tokens.tokens
            is_padded = (self._is_replaying or self._splits_dense) and rows > tokens
            if tokens not in (0, rows) and not is_padded and name not in self._with_own_rows:
                self._note_faults([name], _OTHER_ROWS)

    @torch.compiler.disable
    def _before_forward(self, input_ids: torch.Tensor) -> _Calls:
        tokens = self._layers.own_tokens
        is_padded = (self._is_replaying or self._splits_dense) and len(input_ids) > tokens.tokens
        if tokens.adapters and len(input_ids) != tokens.tokens and not is_padded:
            raise RuntimeError("SGLang changed a batch after it had named the adapters.")
        self._called = {}
        return self._called

    @torch.compiler.disable
    def _after_forward(self, input_ids: torch.Tensor, called: _Calls) -> None:
        layers, head = self._layers, self._model.head
        for queries in self._model.indexer_queries:
            if called.keys().isdisjoint(queries):  # the texts are so short that it keeps all tokens
                called |= {name: set() for name in queries}
        if self.is_starting or (input_ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._note_faults(layers.bindings.contexts.keys() - called.keys(), _UNCALLED)
        elif layers.own_tokens.adapters:
            wanted = {*layers.adapted, *self._model.experts} - self._optional
            replayed = self._in_graphs if self._is_replaying else None
            self._note_faults(wanted.difference(called, replayed or ()), _UNCALLED)
            if head and head.has_rows_left and head.layer.name in wanted:
                self._note_faults([head.layer.name], _OTHER_ROWS)

    def _watch(self, host_forward: Any) -> Any:
        @functools.wraps(host_forward)
        def forward(input_ids: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            called = self._before_forward(input_ids)
            try:
                output = host_forward(input_ids, *arguments, **options)
            finally:
                self._called = None
            self._after_forward(input_ids, called)
            return output

        # The host may compile the model's forward, but the watch must run every time.
        return torch.compiler.disable(forward, recursive=False)

    @contextlib.contextmanager
    def capturing_prefill(self, batch: Any, tokens: int) -> Iterator[None]:
        """Around each run of the model's body. A graph serves the layers that got all its rows."""
        self._called = called = _Calls()
        # A size's graph for no cached rows comes first. Its others may call these on such rows.
        left_out = set(self._expanded) if _has_cached_rows(batch) else set()
        hooks = [
            self._model.linears[name].host.register_forward_pre_hook(
                lambda *_, name=name: self._expanded.add(name)
            )
            for name in (self._latent if has_full_prefill_graphs() else ())
        ]
        for name in left_out:
            self._layers.bindings.contexts[name].is_served = False
        try:
            with self._layers.launching_everything():
                yield
        finally:
            self._called = None
            for hook in hooks:
                hook.remove()
            for name in left_out:
                self._layers.bindings.contexts[name].is_served = name not in self._faults
        whole = {name for name, rows in called.items() if rows == {tokens}} | left_out
        self._in_graphs = whole if self._in_graphs is None else whole & self._in_graphs

    @contextlib.contextmanager
    def replaying_prefill(self) -> Iterator[None]:
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying = False

    def are_in_prefill_graphs(self, names: Set[str], batch: Any) -> bool:
        """The head always runs after the graph. No graph knows the adapters of cached rows."""
        if self._expanded & names and _has_cached_rows(batch):
            return False
        head = self._model.head
        return names - (self._in_graphs or set()) <= ({head.layer.name} if head else set())

    def run_at_start(self, runner: Any) -> None:
        """On every rank, once attention is set up."""
        steps = [(ForwardMode.EXTEND, min(_PROMPT_TOKENS, runner.model_config.context_len))]
        if runner.is_generation:
            steps.append((ForwardMode.DECODE, runner.decode_num_tokens_per_req()))
        if runner.device == "cpu":  # a dummy step asks this, which only CUDA's backends answer
            runner.attn_backend.get_cuda_graph_seq_len_fill_value = lambda: 1
        requests = get_parallel().attn_tp_size if self._splits_dense else 1  # it pads no dummy
        self._set_starting(True)
        for mode, tokens in steps:
            try:
                _dummy_step(runner.eager_runner, mode, requests, tokens)
            except Exception as error:  # SGLang has no such step for some attention backends
                logger.warning(
                    "moelora could not check a dummy %s step (%r). It checks the real ones.",
                    *(mode.name, error),
                )
        for experts in self._model.experts.values():
            if not experts.has_met_rows:
                experts.run_on_random_rows(self._layers.own_tokens.slots.device)
        self._set_starting(False)
        differing = [name for name, one in self._model.experts.items() if one.differs_from_host]
        what = f"{min(differing, default='')}, which it computes otherwise than the host does,"
        refuse_any((differing, what, "Serve this model on vLLM"))

    def _set_starting(self, is_starting: bool) -> None:
        self.is_starting = is_starting
        for experts in self._model.experts.values():
            experts.is_compared = is_starting


@torch.no_grad()
def _dummy_step(runner: Any, mode: Any, requests: int, tokens: int) -> None:
    buffers = runner._alloc_dummy_decode_buffers(
        requests, num_tokens_per_req=tokens, allocate_logits_buffer=False
    )
    is_prefill = mode is ForwardMode.EXTEND
    runner._dummy_run(
        requests,
        forward_mode_override=mode,
        buffers=buffers,
        extend_num_tokens_per_req=tokens if is_prefill else None,
    )
