"""Stand-ins for the C++ ops of the sampler in vLLM's torch model runner."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        temperature = float(temperatures[request])
        if request < 0 or temperature == 0:
            continue
        # Seed and position alone decide the draw, so it does not depend on the batch.
        seed = random.Random(f"{int(seeds[request])} {int(positions[row])}").getrandbits(63)
        scores = logits[row].double() / (temperature if apply_temperature else 1)
        generator = torch.Generator().manual_seed(seed)
        tokens[row] = torch.multinomial(scores.softmax(-1), 1, generator=generator)[0]
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    check_dead_ends: bool,
) -> None:
    for scores, request, position in zip(logits, requests.tolist(), positions, strict=False):
        if count := int(allowed_counts[request]):
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed_tokens[request, :count]] = False
            scores[banned] = -math.inf
        count = int(bias_counts[request])
        scores[bias_tokens[request, :count]] += biases[request, :count]
        if position + 1 < min_lengths[request]:
            stops = stop_tokens[request, : int(stop_counts[request])]
            stop_scores = scores[stops]
            scores[stops] = -math.inf
            # A grammar may allow nothing but a stop token.
            if check_dead_ends and may_stop_early[request] and scores.isneginf().all():
                scores[stops] = stop_scores


OPS: list[Callable[..., object]] = [gumbel_sample_cpu, apply_logit_bias_cpu]
