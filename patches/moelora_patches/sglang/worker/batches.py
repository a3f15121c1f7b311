"""Which adapter each row of a batch has. Under data-parallel attention, all ranks ask together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.layers.dp_attention import dp_slot_in

from moelora_patches.sglang.worker.reads import from_every_rank

# Runs of rows in order, each with its adapter's id, or None, and its length.
Runs = list[tuple[str | None, int]]


@dataclass(frozen=True)
class Rows:
    tokens: Runs
    scored: Runs | None  # those that reach the head, if they are not the tokens
    gathered: Runs = field(default_factory=list)  # the tokens of all ranks

    @property
    def adapters(self) -> set[str | None]:
        return {key for key, _ in (*self.tokens, *self.gathered) if key}


def _tokens(batch: Any) -> Sequence[int]:
    if batch.forward_mode.is_decode_or_idle():
        return [1] * len(batch.lora_ids)
    if batch.forward_mode.is_target_verify():
        return [batch.spec_info.draft_token_num] * len(batch.lora_ids)
    return batch.extend_seq_lens_cpu


def _scored(batch: Any) -> Sequence[int] | None:
    mode = batch.forward_mode
    if mode.is_decode_or_idle() or mode.is_target_verify() or mode.is_dllm_extend():
        return None
    for name in ("token_indices_to_pool", "multi_item_delimiter_indices"):
        if batch.is_prefill_only and (positions := getattr(batch, name, None)) is not None:
            return [len(own) for own in positions]
    lengths = batch.extend_seq_lens_cpu
    if not batch.return_logprob:
        return [1] * len(lengths)
    starts = batch.extend_logprob_start_lens_cpu or lengths
    return [max(1, length - start) for length, start in zip(lengths, starts, strict=False)]


def _runs(batch: Any, counts: Sequence[int]) -> Runs:
    # The host may have padded either list, with requests that have no adapter.
    return list(zip(itertools.chain(batch.lora_ids, itertools.repeat(None)), counts, strict=False))


def rows_of(batch: Any) -> Rows:
    scored = _scored(batch)
    return Rows(_runs(batch, _tokens(batch)), None if scored is None else _runs(batch, scored))


def _fitted(runs: Runs, count: int) -> Runs:
    """Cut or padded to the rows that the host keeps for their rank."""
    fitted = []
    for key, length in (*runs, (None, count)):
        fitted.append((key, min(length, count)))
        count -= min(length, count)
    return fitted


def _joined(by_rank: Sequence[Runs], counts: Sequence[int]) -> Runs:
    return [run for pair in zip(by_rank, counts, strict=True) for run in _fitted(*pair)]


def rows_of_all_ranks(batch: Any, is_head_gathered: bool) -> Rows:
    own, counts = rows_of(batch), batch.global_num_tokens_cpu
    by_rank: list[Rows] = from_every_rank(own)
    tokens = _fitted(own.tokens, counts[dp_slot_in(counts)])
    gathered, scored = _joined([one.tokens for one in by_rank], counts), own.scored
    if is_head_gathered:
        # A CUDA graph has no such counts: its head gets all the tokens.
        counts = getattr(batch, "global_num_tokens_for_logprob_cpu", None)
        scored = counts and _joined([one.scored or one.tokens for one in by_rank], counts)
    return Rows(tokens, scored, gathered)
