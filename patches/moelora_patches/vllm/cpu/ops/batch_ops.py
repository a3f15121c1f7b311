"""Stand-ins for the C++ ops with which vLLM's torch model runner builds and advances a batch.

`requests` maps a row of the batch to a row of the runner's per-request state, and `starts`
gives each batch row's first token. The platform refuses draft tokens, so there are none here.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def _spans(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """(request, first token, end token) for each row of the batch."""
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    table: Tensor, out: Tensor, requests: Tensor, block_counts: Tensor, padded_rows: int
) -> None:
    for row, request in enumerate(requests.tolist()):
        count = int(block_counts[request])
        out[row, :count] = table[request, :count]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding_slot: int,
) -> None:
    slots.fill_(padding_slot)
    if enabled:
        for request, start, end in _spans(requests, starts):
            at = positions[start:end]
            slots[start:end] = table[request, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    for request, start, end in _spans(requests, starts):
        pending = all_tokens[request, int(computed[request]) : int(prefill_lengths[request])]
        if len(pending):
            input_ids[start:end] = pending[: end - start]
            if len(pending) > end - start:
                next_tokens[..., request] = pending[end - start]


def get_prompt_logprobs_token_ids_cpu(
    token_count: int, starts: Tensor, requests: Tensor, computed: Tensor, all_tokens: Tensor
) -> Tensor:
    targets = torch.zeros(token_count, dtype=torch.int64)
    for request, start, end in _spans(requests, starts):
        following = all_tokens[request, int(computed[request]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, (request, start, end) in enumerate(_spans(requests, starts)):
        done = int(computed[request])
        positions[start:end] = torch.arange(done, done + end - start)
        lengths[row] = done + end - start


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompt_positions: Tensor,
    shifts: Tensor,
    requests: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Multimodal models give each token a position on several axes."""
    by_request = prompt_positions.unflatten(0, (-1, len(positions)))
    for request, start, end in _spans(requests, starts):
        at = int(computed[request]) + torch.arange(end - start)
        is_prompt = computed[request] < prefill_lengths[request]
        positions[:, start:end] = by_request[request][:, at] if is_prompt else at + shifts[request]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    sampled_per_step: int,
) -> Tensor:
    """Feeds each decoding request its last token, and returns the tokens that need logits."""
    last = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding]].flatten().to(input_ids.dtype)
    return last


def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    all_tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : int(sampled_counts[row])].tolist():
            all_tokens[request, int(total_lengths[request])] = token
            total_lengths[request] += 1
            last_sampled[request] = token
            if token_counts is not None:
                token_counts[request, token] += 1
        scheduled = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[request] += scheduled - int(rejected_counts[row])


OPS: list[Callable[..., object]] = [
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    get_prompt_logprobs_token_ids_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
]
