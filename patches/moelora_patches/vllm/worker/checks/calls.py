"""Run a decode step and a prefill, and see that each LoRA layer is called on the batch's rows."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA

from moelora_patches.vllm.layers.dispatch import DispatchedSlots
from moelora_patches.vllm.layers.linear.ops import SequenceParallelContext
from moelora_patches.vllm.layers.towers import TowerContext
from moelora_patches.vllm.versions import features
from moelora_plugin.pool.head_context import HeadContext
from moelora_plugin.pool.latent_context import LatentContext
from moelora_plugin.pool.token_contexts import EmbeddingContext

UNCALLED = "this model does not call that layer in every step"
OTHER_ROWS = "this model gives that layer other rows than the batch's tokens"
_MOST_CPU_TOKENS = 5


class _Punica:
    """In place of a stock layer's punica wrapper. It reports each call, and adds nothing."""

    def __init__(self, host_punica: Any, report: Callable[[int], None]) -> None:
        self._host_punica, self._report = host_punica, report

    def __getattr__(self, name: str) -> Any:
        return self._add if name.startswith("add_") else getattr(self._host_punica, name)

    def _add(self, y: Any, *arguments: Any, **options: Any) -> Any:
        self._report(len(y))
        return y


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _keeping_tensors(model: torch.nn.Module) -> Iterator[None]:
    """Puts back each tensor that a module swaps for one of another layout.

    Only an eager run does that, as when RoPE casts its cache. The graph that the host has already
    compiled has no guards, and would read the new tensor as if it were the old.
    """
    held: list[tuple[Any, str, torch.Tensor]] = [
        (owner, name, value)
        for module in model.modules()
        for owner in (vars(module), module._buffers, module._parameters)
        for name, value in owner.items()
        if isinstance(value, torch.Tensor)
    ]
    try:
        yield
    finally:
        for owner, name, old in held:
            new = owner.get(name)
            # One that has changed its size is a workspace, which no graph reads.
            if isinstance(new, torch.Tensor) and new.shape == old.shape:
                has_changed = (new.dtype, new.stride()) != (old.dtype, old.stride())
                owner[name] = old if has_changed else new


def _run_model(runner: Any, tokens: int, is_decode: bool) -> torch.Tensor | None:
    """With attention, since some layers run only there. Returns the rows that would be sampled."""
    if hasattr(runner, "lora_state"):  # Model Runner V2, which has captured no graph yet
        options: dict[str, Any] = {"skip_attn": False}
        options |= {"num_active_loras": 0} if features.SECOND_RUNNER_COUNTS_ADAPTERS else {}
    else:
        options = {"force_attention": True, "cudagraph_runtime_mode": CUDAGraphMode.NONE}
    return runner._dummy_run(tokens, uniform_decode=is_decode, **options)[1]


def _embed(runner: Any, model: Any, tokens: int) -> None:
    """With a placeholder for an image among the tokens, since some models then leave it out."""
    ids = torch.zeros(tokens, dtype=torch.int32, device=runner.device)
    if "is_multimodal" in inspect.signature(model.embed_input_ids).parameters:
        is_image = torch.arange(tokens, device=runner.device) == 1
        model.embed_input_ids(ids, multimodal_embeddings=[], is_multimodal=is_image)
    else:
        model.embed_input_ids(ids)


def _steps(runner: Any) -> list[tuple[int, bool]]:
    """The second has more tokens than a batch has requests, so that some are in a prefill."""
    scheduler = runner.scheduler_config
    decode = getattr(runner, "decode_query_len", getattr(runner, "uniform_decode_query_len", 1))
    prefill = min(2 * scheduler.max_num_seqs + 1, scheduler.max_num_batched_tokens)
    if runner.device.type == "cpu":
        prefill = min(prefill, _MOST_CPU_TOKENS)
    return [(decode, True), (prefill, False)]


def bypassed_in_towers(manager: Any, contexts: Mapping[str, Any]) -> dict[str, str]:
    """Of each tower and connector that has run, as in the host's profile of its memory."""
    towers = {name: one for name, one in contexts.items() if isinstance(one, TowerContext)}
    if not towers:
        return {}
    prefixes = *manager.mm_mapping.tower_model, *manager.mm_mapping.connector
    parts = {name: max(filter(name.startswith, prefixes), key=len) for name in towers}
    have_run = {parts[name] for name, one in towers.items() if one.has_run}
    return {n: UNCALLED for n, one in towers.items() if parts[n] in have_run and not one.has_run}


def find_faults(
    runner: Any, manager: Any, contexts: Mapping[str, Any], stock: Mapping[str, Any]
) -> dict[str, str]:
    """By layer name. `contexts` are those of pooled layers, and `stock` the host's own layers."""
    model, faults = manager.model, dict[str, str]()
    calls: dict[str, list[int]] = defaultdict(list)
    heads = {name for name, one in contexts.items() if isinstance(one, HeadContext)}
    own_rows = heads | {name for name, one in contexts.items() if isinstance(one, LatentContext)}
    may_share = {
        name
        for name, one in contexts.items()
        if isinstance(one, SequenceParallelContext) or getattr(one, "gathered", None)
    }
    kinds = EmbeddingContext, VocabParallelEmbeddingWithLoRA
    embeddings = [name for name, one in {**contexts, **stock}.items() if isinstance(one, kinds)]
    config, padding = runner.model_config, runner.parallel_config.tensor_parallel_size
    embeds_apart = manager.supports_mm or config.is_multimodal_model or config.enable_prompt_embeds

    def report(name: str, rows: int) -> None:
        calls[name].append(rows)

    with contextlib.ExitStack() as stack, torch.inference_mode():
        stack.enter_context(_keeping_tensors(model))
        # A compiled graph would not report the stock layers.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if "do_not_compile" in vars(module):
                stack.enter_context(_replaced(module, "do_not_compile", True))
        for name, context in contexts.items():
            stack.enter_context(_replaced(context, "on_call", partial(report, name)))
            if isinstance(slots := getattr(context, "gathered", None), DispatchedSlots):
                stack.enter_context(_replaced(slots, "is_checking", True))
        for name, layer in stock.items():
            punica = _Punica(layer.punica_wrapper, partial(report, name))
            stack.enter_context(_replaced(layer, "punica_wrapper", punica))

        for tokens, is_decode in _steps(runner):
            calls.clear()
            manager.token_slots.tokens = 0
            sampled = _run_model(runner, tokens, is_decode)
            tokens = manager.token_slots.tokens or tokens  # the runner may have cut the batch
            if heads and sampled is not None:
                model.compute_logits(sampled)
            if embeds_apart and not all(name in calls for name in embeddings):
                _embed(runner, model, tokens)
            for name in (*contexts, *stock):
                if name not in calls:
                    faults.setdefault(name, UNCALLED)
                elif name not in own_rows:
                    share = -(-tokens // padding) if name in may_share else None
                    if any(not 0 <= n - tokens < padding and n != share for n in calls[name]):
                        faults[name] = OTHER_ROWS
    paused = (n for n, one in contexts.items() if getattr(one, "has_met_other_ids", False))
    return faults | dict.fromkeys(paused, OTHER_ROWS)
